"""Choose a data set's split, and tell a folder's splits from the names of its files."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from dstrainer.data.text.file_types import bare_name, file_type
from dstrainer.data.text.sources.request import Request, listed, listed_files

# The words by which `datasets` knows a split.
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_KINDS = {word: kind for kind, words in _WORDS.items() for word in words}
_WORD = re.compile(r"[^\W\d_]+")
# The hub's name for a shard.
SHARD = re.compile(r"(?P<split>.+)-\d{5}-of-(?P<count>\d{5})(-[0-9a-f]+)?")


def split_kind(name: str) -> str | None:
    """Which of train, validation and test a name such as `train_sft` speaks of first, if any."""
    return next((_KINDS[word] for word in _WORD.findall(name.lower()) if word in _KINDS), None)


def choose_split(request: Request, names: Collection[str]) -> str:
    """The split that was asked for, or else the only one that suits the option. That is never a test split."""
    wanted = request.split or ("validation" if request.for_validation else "train")
    if wanted in names:
        return wanted
    # "val" may be asked for, or be there, in place of "validation".
    matches = [name for name in names if wanted in _KINDS and _KINDS.get(name.lower()) == _KINDS[wanted]]
    if not matches and request.split is None:
        matches = [name for name in names if split_kind(name) == wanted]
    if len(matches) == 1:
        return matches[0]
    remedy = f"Name one, as in {request.name}:{(matches or list(names))[-1]}"
    if request.for_validation and request.split is None:
        remedy += ", or use --task.val_fraction"
    raise request.error(f"has no split named {wanted}. It has: {listed(names)}. {remedy}.")


def take_split(request: Request, root: Path, files: list[Path]) -> list[Path]:
    """The files of the wanted split, or all of them if their names show no splits."""
    splits = _group_by_split(root, files)
    unnamed = splits.pop(None, [])
    kinds = {split_kind(name) for name in splits if name}
    if request.split is not None:
        taken = _files_of_given_split(request, root, splits, unnamed)
    elif not splits:
        taken = files
    elif unnamed and not request.for_validation and "train" not in kinds:
        taken = unnamed
    elif unnamed and not request.for_validation and kinds == {"train"}:
        request.warn(
            f"took the training split of {request.name}, and also {listed_files(unnamed, root)}, which belong(s) to "
            f"no split. Give {request.name}:{next(iter(splits))} for that split alone."
        )
        taken = files
    else:
        taken = splits[choose_split(request, [name for name in splits if name])]
    return request.keep(taken, files, root, f"that are outside the split (give '{root}/**' to take every file)")


def _files_of_given_split(
    request: Request, root: Path, splits: dict[str | None, list[Path]], unnamed: list[Path]
) -> list[Path]:
    """Any name of a file or folder may be asked for as a split, such as `unsupervised`."""
    named = {name: files for name, files in splits.items() if name}
    for file in unnamed:
        for part in _name_parts(root, file):
            shard = SHARD.fullmatch(part)
            if request.split == (shard["split"] if shard else part) and request.split not in splits:
                named.setdefault(request.split or "", []).append(file)
                break
    if not named:
        raise request.error(f"has no splits, so none named {request.split}. Give it without a split.")
    return named[choose_split(request, named)]


def warn_of_held_out_names(request: Request, root: Path, files: list[Path]) -> None:
    """Name the files that are taken although they may belong to another split."""
    suspect_kinds = {"train", "test"} if request.for_validation else {"validation", "test"}
    suspects = []
    for file in files:
        words = _WORD.findall(" ".join(_name_parts(root, file)).lower())
        if suspect_kinds.intersection(map(_KINDS.get, words)):
            suspects.append(file)
    if suspects and request.split is None:
        request.warn(
            f"took {len(suspects)} file(s) from {request.name} whose names may mean another split: "
            f"{listed_files(suspects, root)}. If they do, move them, or give a glob that leaves them out."
        )


class _Mention(NamedTuple):
    """A split's word in the name of a file or folder."""

    kind: str
    # The name's other words, which its counterparts in other splits share.
    before: tuple[str, ...]
    after: tuple[str, ...]


def _name_parts(root: Path, file: Path) -> list[str]:
    return [*file.relative_to(root).parts[:-1], bare_name(file)]


def _mentions(root: Path, file: Path) -> list[_Mention]:
    mentions = []
    for part in _name_parts(root, file):
        words = tuple(_WORD.findall(part.lower()))
        for index, word in enumerate(words):
            if word in _KINDS:
                mentions.append(_Mention(_KINDS[word], words[:index], words[index + 1 :]))
    return mentions


def _group_by_split(root: Path, files: list[Path]) -> dict[str | None, list[Path]]:
    """The files by the name of their split, with None for those of no split."""
    mentions = {file: _mentions(root, file) for file in files}
    kinds_by_context = defaultdict(set)
    for file in files:
        for mention in mentions[file]:
            kinds_by_context[mention.before, mention.after].add(mention.kind)
    paired = {context for context, kinds in kinds_by_context.items() if len(kinds) > 1}

    splits = defaultdict(list)
    for file in files:
        splits[_split_of(file, mentions[file], paired)].append(file)
    return dict(splits)


def _split_of(file: Path, mentions: list[_Mention], paired: set[tuple[tuple[str, ...], tuple[str, ...]]]) -> str | None:
    """A word such as "test" is common in the names of documents, so only some places make it a split's."""
    shard = SHARD.fullmatch(bare_name(file))
    alone = [mention for mention in mentions if not mention.before and not mention.after]
    with_counterpart = [mention for mention in mentions if (mention.before, mention.after) in paired]
    if alone:
        # In train/train.jsonl beside train/test.jsonl, the inner name counts. In train/test.txt it is a title.
        return alone[0 if file_type(file).is_plain_text else -1].kind
    if shard and split_kind(shard["split"]):
        return _KINDS.get(shard["split"], shard["split"])
    if with_counterpart:
        return with_counterpart[0].kind
    at_the_end = [mention for mention in mentions if not mention.after]
    if at_the_end and not file_type(file).is_plain_text:
        return at_the_end[0].kind
    return None
