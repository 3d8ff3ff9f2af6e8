"""A sample before it is tokenized, and the limits on what one chat may become."""

from dstrainer.data.text.records import RowError

# Pieces of text with quote marks. They are context and answer in turn, so those at odd indices carry loss.
SampleText = list[str]

# Each answer is rendered with all that came before it, and may need a sample of its own.
MAX_ANSWERS = 1_000
MAX_CHARS = 64_000_000


def check_answer_count(count: int) -> None:
    if count > MAX_ANSWERS:
        raise RowError(f"the chat has {count:,} answers to learn, and the limit is {MAX_ANSWERS:,}. Split the row.")


def check_size(chars: int) -> None:
    if chars > MAX_CHARS:
        raise RowError(
            f"the chat's samples, each with its context, have more than {MAX_CHARS:,} characters. Split the row."
        )
