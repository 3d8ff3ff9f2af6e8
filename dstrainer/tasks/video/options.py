"""The options of sample videos, and the inputs of one generation. `Sampling`'s docstring is text of `--task.help`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from dstrainer.errors import UserError


@dataclass(kw_only=True)
class Sampling:
    """Sample videos, which go to samples/ and TensorBoard at each validation and at the end.

    Args:
        count: Make one for each of the first so many validation samples, or training samples if there are none.
        prompts: Also make one for each of these prompts, where the task needs no other input.
        every: Also make them every this many steps; 0 is never.
        steps: Euler steps; by default the task's own number.
        guidance: The scale of classifier-free guidance; 1 is none.
        negative_prompt: What guidance steers away from.
    """

    count: int = 0
    prompts: list[str] = field(default_factory=list)
    every: int = 0
    steps: int | None = None
    guidance: float = 5.0
    negative_prompt: str = ""


@dataclass(kw_only=True)
class Request:
    """What to generate from. Each task takes some of these.

    Args:
        prompt: The caption.
        video: The video to continue, convert, upsample, dub or take the motion from.
        image: The first frame.
        last_image: The last frame.
        control: The control video, or the auxiliary stream.
        modality: What the auxiliary stream shows.
        audio: The sound to speak.
        seed: Seeds the noise.
    """

    prompt: str = ""
    video: str | None = None
    image: str | None = None
    last_image: str | None = None
    control: str | None = None
    modality: str | None = None
    audio: str | None = None
    seed: int = 0

    def check(self, what: str, *, needs: Sequence[str] = (), may_have: Sequence[str] = ()) -> None:
        """Refuse a request that lacks an input in `needs`, or has one that the task `what` would ignore."""
        for name, value in asdict(self).items():
            if name in needs and not value:
                raise UserError(f"{what} needs --{name} to generate from.")
            if value and name not in (*needs, *may_have, "seed"):
                raise UserError(f"{what} makes no use of --{name}. Leave it out.")
