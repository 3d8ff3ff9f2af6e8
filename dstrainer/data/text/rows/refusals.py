"""Refuse rows whose meaning would be lost if only their text were learned."""

from typing import Any

from dstrainer.data.text.records import RowError
from dstrainer.data.text.row_formats import shown
from dstrainer.data.text.rows.values import is_absent

_MEDIA_KINDS = ("image", "video", "audio")
_MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios")
# The second is LLaMA-Factory's.
_LABEL_KEYS = ("label", "kto_tag")
_TEXT_ONLY = "and CausalLM trains on text only"


def refuse_other_tasks(row: dict[str, Any]) -> None:
    refuse_media(row, "the row")
    if pair := [key for key in ("chosen", "rejected") if not is_absent(row.get(key))]:
        raise RowError(
            f'the row has "{pair[0]}", so it is preference data, and CausalLM has no preference loss. To learn the '
            f'chosen answers, write them as "messages" or "completion", and {_drop(pair)}'
        )
    for key in _LABEL_KEYS:
        if not is_absent(row.get(key)):
            raise RowError(
                f'the row has the "{key}" {shown(row[key])}, which CausalLM would not learn or obey. If it rates the '
                'answer, keep only the good rows. If it is a class to predict, write it as the "completion" of a '
                f'"prompt". Then, or to learn the text alone, {_drop([key])}'
            )


def refuse_media(fields: dict[str, Any], name: str) -> None:
    for key in _MEDIA_KEYS:
        if key in fields and not is_absent(fields[key]):
            raise RowError(
                f'{name} has "{key}", {_TEXT_ONLY}. Leave such rows out. If the text is enough, {_drop([key])}'
            )


def refuse_media_part(part: dict[str, Any], name: str) -> None:
    kind = str(part.get("type"))
    if any(medium in kind for medium in _MEDIA_KINDS):
        raise RowError(f"{name} has a part of type {shown(kind)}, {_TEXT_ONLY}. Leave out such rows or parts.")
    refuse_media(part, f"a part of {name}")


def _drop(keys: list[str]) -> str:
    return f'drop the column: dataset.remove_columns({shown(keys)}).to_parquet("train.parquet") in `datasets`.'
