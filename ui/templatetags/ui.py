"""The template tags and filters that all pages share. docs/pages.md lists them."""

import re
from datetime import datetime, timedelta
from functools import cache
from html import escape
from typing import Any, NamedTuple

from django import forms, template
from django.conf import settings
from django.db.models import Model
from django.template.loader import render_to_string
from django.utils import dateformat, timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from access import gate
from access.models import AnyUser
from common.formatting import format_duration
from ui.charts import Chart
from ui.conflicts import ORIGINAL_VALUES, sign_original_values, with_subforms
from ui.forms import SecretArea
from ui.pages import ListPage

register = template.Library()

_STATUSES_BY_TONE = {
    "red": "open failed fail error timed_out upstream_failed partial_success breached undeliverable p1 high",
    "orange": "could_not_measure warn warning stale retrying late p2 medium",
    "yellow": "acknowledged no_data never_received p3",
    "green": "success pass passing ok recovered fixed enabled active sent delivered",
    "blue": "in_progress running started queued pending training draft",
}
TONES = {status: tone for tone, statuses in _STATUSES_BY_TONE.items() for status in statuses.split()}


@register.simple_tag
@cache
def icon(name: str, classes: str = "") -> SafeString:
    svg = (settings.BASE_DIR / "static/vendor/tabler-icons" / f"{name}.svg").read_text()
    svg = re.sub(r'class="[^"]*"', f'class="icon {classes}" aria-hidden="true"', svg, count=1)
    return mark_safe(" ".join(svg.split()))


@register.simple_tag
def badge(value: object, label: str = "", tone: str = "") -> str:
    """A coloured label for a status or priority. The colour comes from `TONES`, unless `tone` is given."""
    if not value:
        return ""
    status = str(value)
    return format_html(
        '<span class="tag-badge tone-{}">{}</span>',
        tone or TONES.get(status.lower(), "gray"),
        label or status.replace("_", " ").capitalize(),
    )


@register.simple_tag
def snippet(text: str) -> str:
    return render_to_string("parts/snippet.html", {"text": text})


@register.simple_block_tag
def script(content: str) -> str:
    """A snippet that is written in the template."""
    return snippet(mark_safe(content.strip()))  # The template has escaped its variables.


@register.simple_tag
def chart(chart: Chart | None) -> str:
    return render_to_string("parts/chart.html", {"chart": chart}) if chart else ""


@register.simple_tag
def error_text(text: str) -> str:
    return format_html('<pre class="error-text" tabindex="0">{}</pre>', text) if text else ""


# Permissions


@register.simple_tag(takes_context=True)
def may(context: template.Context, action: str, row: Model) -> bool:
    """It makes one query, so do not use it for each row of a list."""
    return gate.may(context["user"], action, row)


@register.simple_tag(takes_context=True)
def view_limit(context: template.Context) -> str:
    """A sentence that says how the user's view is limited. It is empty for a user who sees everything."""
    user = context.get("user")
    return _describe_view_limit(user) if user and user.is_authenticated else ""


@register.simple_block_tag(takes_context=True)
def empty_state(
    context: template.Context, content: str, title: str, text: str = "", icon: str = "inbox"
) -> str:
    """What an empty list shows. A limited user is not told "No jobs yet", since there may be hidden jobs."""
    view = context.get("view")
    is_refusal = icon == "lock"  # It gives its own reason.
    if isinstance(view, ListPage) and not (is_refusal or getattr(view.model, "personal", False)):
        user = view.request.user
        if (limit := _describe_view_limit(user, view.model)) and gate.sees_any(user, view.model):
            title, text = f"{title.removesuffix(' yet')} in your view", limit
        elif limit:
            # Drop the buttons too. One such as "See closed alerts" would lead to the same refusal.
            content = ""
            title, text, icon = "You cannot see this list", f"{limit} Ask an admin for more.", "lock"
    values = {"content": content, "title": title, "text": text, "symbol": icon}
    return render_to_string("parts/empty.html", values)


def _describe_view_limit(user: AnyUser, model: type[Model] | None = None) -> str:
    """The sentence depends only on the user's rights, so it reveals nothing about the hidden rows."""
    scope = gate.scope_of(user)
    if user.is_superuser:
        return ""
    remainder = "only what was shared with you" if scope.grants else "no jobs, tables or alerts"
    if not scope.permissions:
        return f"You have no role, so you see {remainder}."
    if model and not gate.may(user, "view", model):
        return f"Your role does not let you see {model._meta.verbose_name_plural}."
    if scope.all_domains:
        return ""
    if not scope.domain_ids:
        return f"You have no domain, so you see {remainder}."
    domains = "domain" if len(scope.domain_ids) == 1 else "domains"
    return f"You see only your {domains}{' and what was shared with you' if scope.grants else ''}."


# Forms


@register.inclusion_tag("parts/form_top.html")
def form_top(form: forms.BaseForm, stored: forms.BaseForm | None = None) -> dict[str, Any]:
    """Lists all of a form's errors. Given the `stored` form, it also adds `original_values`."""
    subforms = with_subforms(form)
    fields = [field for subform in subforms for field in subform]
    errors: list[dict[str, Any]] = [
        {"text": text} for subform in subforms for text in subform.non_field_errors()
    ]
    errors += [{"text": text, "field": field} for field in fields for text in field.errors]
    if errors:
        # A secret's box is now empty. If the user submitted it like that, the old secret would be kept.
        reminder = "Enter it again, since secrets are not sent back to the page."
        errors += [{"text": reminder, "field": field} for field in fields if _has_entered_secret(field)]
    for subform in subforms:
        subform.errors_are_listed = True  # type: ignore[attr-defined]
    return {"errors": errors, "original_values": original_values(stored) if stored else ""}


@register.simple_tag
def original_values(form: forms.BaseForm) -> str:
    """The hidden field that `ui.conflicts` needs. Use it directly on a page that has no `form_top`."""
    signed = sign_original_values(form)
    return format_html('<input type="hidden" name="{}" value="{}">', ORIGINAL_VALUES, signed)


@register.filter
def control(field: forms.BoundField) -> str:
    """A field's widget in Tabler's style, without its label."""
    widget = field.field.widget
    if isinstance(widget, forms.CheckboxInput):
        style = "form-check-input"
    else:
        style = "form-select" if isinstance(widget, forms.Select) else "form-control"
    classes = [style, widget.attrs.get("class"), "is-invalid" if field.errors else None]
    return field.as_widget(attrs={"class": " ".join(filter(None, classes))})


@register.simple_tag
def select_options(groups: list[tuple[str | None, list[dict[str, Any]], int]]) -> str:
    """Django renders two templates for each option of a select, which is slow for 600 time zones."""
    lines = []
    for label, options, _ in groups:
        tags = [
            f'<option value="{escape(str(option["value"]))}"{" selected" if option["selected"] else ""}>'
            f"{escape(str(option['label']))}</option>"
            for option in options
        ]
        lines += [f'<optgroup label="{escape(str(label))}">', *tags, "</optgroup>"] if label else tags
    return mark_safe("\n".join(lines))


def _has_entered_secret(field: forms.BoundField) -> bool:
    return isinstance(field.field.widget, forms.PasswordInput | SecretArea) and bool(field.data)


# Times


@register.filter
def when(time: datetime | None) -> str:
    """A date and time in the user's time zone."""
    if not time:
        return ""
    local = timezone.localtime(time)
    is_this_year = local.year == timezone.localtime().year
    return _time_element(time, dateformat.format(local, "j M, H:i" if is_this_year else "j M Y, H:i"))


@register.filter
def ago(time: datetime | None) -> str:
    """For example `5 min ago` or `in 2 h`. A time that is over a week away is shown as a date."""
    if not time:
        return ""
    seconds = (timezone.now() - time).total_seconds()
    if abs(seconds) > 7 * 86_400:
        return when(time)
    if abs(seconds) < 60:
        return _time_element(time, "just now" if seconds > -5 else "within a minute")
    if seconds > 0:
        return _time_element(time, f"{format_duration(seconds, most_units=1)} ago")
    # Round to the nearest unit. Rounded down, a new silence of 4 hours would end "in 3 h".
    unit = next(size for size in (86_400, 3600, 60) if -seconds >= size)
    return _time_element(time, f"in {format_duration(round(-seconds / unit) * unit)}")


@register.filter
def duration(length: timedelta | float | None) -> str:
    """For example `1 h 5 min`, from a timedelta or a number of seconds."""
    if not isinstance(length, timedelta | int | float):
        return ""
    seconds = length.total_seconds() if isinstance(length, timedelta) else length
    return format_duration(seconds, most_units=2)


def _time_element(time: datetime, text: str) -> str:
    local = timezone.localtime(time)
    return format_html(
        '<time datetime="{}" title="{}">{}</time>',
        local.isoformat(timespec="seconds"),
        local.strftime("%a %d %b %Y, %H:%M:%S %Z"),
        text,
    )


# The main menu. A link is shown only to users who have its permission.


class Link(NamedTuple):
    label: str
    path: str
    icon: str = ""
    permission: str = ""


DAILY = [
    Link("Home", "/", "home"),
    Link("Alerts", "/alerts/", "bell"),
    Link("Jobs", "/jobs/", "stack-2"),
    Link("Tables", "/tables/", "table"),
    Link("Monitors", "/monitors/", "radar-2"),
    Link("Silences", "/silences/", "bell-off", "alerts.view_silence"),
    Link("Insights", "/insights/", "chart-bar", "alerts.view_alert"),
]
SET_UP = [
    Link("Integrations", "/integrations/", "plug", "jobs.view_integration"),
    Link("Warehouses", "/warehouses/", "database", "lineage.view_warehouse"),
    Link("Audiences", "/audiences/", "users", "audiences.view_audience"),
    Link("Owners", "/owners/", "users-group", "jobs.view_job"),
    Link("Settings", "/settings/guide/", "settings", "access.change_accountsettings"),
    Link("Users and admin", "/admin/access/user/", "lock", "access.administer_user"),
]
PERSONAL = [
    Link("Profile and keys", "/profile/", "key"),
    Link("Subscriptions", "/subscriptions/", "mail", "jobs.view_job"),
    Link("Notification settings", "/notifications/", "bell-ringing"),
    Link("API", "/api/v1/docs/", "api"),
]
# Pages that have no link of their own highlight another link.
LISTED_UNDER = {
    "/runs/": "/jobs/",
    "/failures/": "/alerts/",
    "/storms/": "/alerts/",
    "/queries/": "/tables/",
    "/settings/": "/settings/guide/",
    "/admin/": "/admin/access/user/",
}


@register.inclusion_tag("parts/navigation.html", takes_context=True)
def navigation(context: template.RequestContext) -> dict[str, Any]:
    user, path = context["user"], context.request.path
    section = "/".join(path.split("/")[:2]).rstrip("/") + "/"
    sections = [("", DAILY), ("Set-up", SET_UP), (f"You: {user.get_username()}", PERSONAL)]
    return {
        "sections": [(heading, _allowed(user, links)) for heading, links in sections],
        "current": LISTED_UNDER.get(section, section),
    }


ADMIN_TABS = [
    Link("Users", "/admin/access/user/", permission="access.view_user"),
    Link("Teams", "/admin/access/team/", permission="access.view_team"),
    Link("Roles", "/admin/auth/group/", permission="auth.view_group"),
    Link("Domains", "/admin/access/domain/", permission="access.view_domain"),
    Link("Keys", "/admin/access/key/", permission="access.view_key"),
    Link("Log entries", "/admin/auditlog/logentry/", permission="auditlog.view_logentry"),
    Link("All records", "/admin/"),
]


@register.inclusion_tag("admin/ui/tabs.html", takes_context=True)
def admin_tabs(context: template.RequestContext) -> dict[str, Any]:
    tabs = _allowed(context["user"], ADMIN_TABS)
    return {"tabs": tabs, "current": next(tab for tab in tabs if context.request.path.startswith(tab.path))}


def _allowed(user: Any, links: list[Link]) -> list[Link]:
    return [link for link in links if not link.permission or user.has_perm(link.permission)]
