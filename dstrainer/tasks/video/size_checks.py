"""Check a video's sizes, since Wan's models silently crop what does not fit their strides."""

from dstrainer.errors import UserError


def check_sizes(
    num_frames: int, height: int, width: int, *, side_multiple: int, frame_multiple: int, prefix: str = "--task."
) -> None:
    """Sides must be multiples of `side_multiple`, and frames one more than a multiple of `frame_multiple`."""
    problems = []
    for name, side in (("height", height), ("width", width)):
        if side < 1 or side % side_multiple:
            problems.append(
                f"{prefix}{name} is {side}, which the model would crop: it takes multiples of {side_multiple}. "
                f"The nearest is {_nearest(side, side_multiple, side_multiple)}."
            )
    if problem := frames_problem(f"{prefix}num_frames", num_frames, frame_multiple):
        problems.append(problem)
    if problems:
        raise UserError("\n".join(problems))


def frames_problem(option: str, frames: int, multiple: int) -> str | None:
    if frames >= 1 and (frames - 1) % multiple == 0:
        return None
    return (
        f"{option} is {frames}, which the model would crop: it takes {multiple}k+1 frames. "
        f"The nearest is {_nearest(frames, multiple, 1)}."
    )


def _nearest(value: int, step: int, least: int) -> str:
    """The nearest of `least`, `least + step` and so on, or both neighbours in a tie."""
    below = least + max(0, value - least) // step * step
    above = below + step
    if value - below == above - value:
        return f"{below} or {above}"
    return str(below if value - below < above - value else above)
