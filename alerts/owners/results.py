"""How a dbt result and its addresses read to an owner."""

from collections.abc import Iterable
from functools import lru_cache

from django.core.exceptions import ValidationError

from alerts.models.owners import NoticeStatus
from audiences.channels import CHANNELS
from jobs.statuses import STEP_FAILED, SUCCEEDED

# From a step's status. A skipped node has none.
NOTICE_STATUS = {
    **dict.fromkeys(STEP_FAILED, NoticeStatus.FAILS.value),
    "warn": NoticeStatus.WARNING.value,
    **dict.fromkeys(SUCCEEDED, NoticeStatus.SUCCESS.value),
}


def addresses_in(owners: Iterable[str]) -> list[str]:
    """Those that can be mailed, each once."""
    return list(dict.fromkeys(filter(None, map(mailable, owners))))


@lru_cache(10_000)
def mailable(owner: str) -> str | None:
    try:
        return CHANNELS["email"].clean(owner, {})
    except ValidationError:
        return None
