"""What a notification says, before any channel has given it a shape. All of it is plain text."""

from typing import Any, Literal

from pydantic import BaseModel


class Item(BaseModel):
    """One thing that failed, or one result."""

    title: str
    detail: str = ""
    error: str = ""
    url: str = ""


class Link(BaseModel):
    label: str
    url: str


class Message(BaseModel):
    type: str  # a webhook's type, such as `alert.opened`
    title: str
    summary: str = ""
    facts: dict[str, str] = {}
    items: list[Item] = []
    omitted: int = 0  # items beyond those listed
    notes: list[str] = []
    impact: list[str] = []
    links: list[Link] = []  # the first is the one to open
    priority: str = ""
    severity: Literal["critical", "error", "warning", "info"] = "error"
    # What a pager should do. `page_again` must ring even if the incident was acknowledged.
    action: Literal["page", "page_again", "update", "acknowledge", "resolve"] = "page"
    unsubscribe_url: str = ""
    data: dict[str, Any] = {}  # a webhook's data

    @property
    def url(self) -> str:
        return self.links[0].url if self.links else ""

    @property
    def left_out(self) -> str:
        return f"{self.omitted:,} more not shown." if self.omitted else ""
