"""Tell the user what became of a data set's rows."""

import logging

from dstrainer.data.text.holdout import Holdout
from dstrainer.data.text.packing import RowStats
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)


def why_empty(stats: RowStats, seq_len: int, holdout: Holdout | None) -> str:
    if stats.rows == 0 and holdout:
        return f"It has too few rows for --task.val_fraction {holdout.fraction}: change that, or add data."
    if stats.rows == 0:
        return "It is empty or blank: add data."
    if stats.truncated_rows:
        return f"No row has a token to learn within its first {seq_len}: raise seq_len."
    return "No row has a token to learn. A sample needs two tokens or more, and a chat needs an assistant turn."


def report_rows(stats: RowStats, option: str, seq_len: int) -> None:
    if stats.ignored_keys:
        logger.warning("%s: these keys of its rows are not used: %s.", option, abridged(stats.ignored_keys))
    if stats.split_chats:
        message = "%s: %d of %d chats are learned in several parts, since the template rewrites their earlier turns."
        logger.info(message, option, stats.split_chats, stats.chats)
    if stats.truncated_rows:
        message = "%s: truncated %d of %d rows to %d tokens. Raise --task.seq_len to keep their ends."
        logger.warning(message, option, stats.truncated_rows, stats.rows, seq_len)
    if stats.dropped_rows:
        logger.warning("%s: dropped %d of %d rows that have no token to learn.", option, stats.dropped_rows, stats.rows)
    if stats.dropped_blocks:
        logger.warning("%s: dropped %d packed block(s) that have no token to learn.", option, stats.dropped_blocks)
