"""The part of the monitor form that every kind shares: the domain, notifications and details."""

from collections.abc import Mapping
from typing import Any

from django import forms
from django.utils.html import format_html_join

from access.gate import scope_of, visible
from access.models import AnyUser
from audiences.models import Audience
from monitors import spec
from monitors.editing import may_publish
from monitors.models import Monitor, MonitorAudience
from ui.conflicts import HiddenState
from ui.forms import ListField, domain_field, set_choices

_MODEL_FIELDS = [
    "name",
    "description",
    "tags",
    "priority",
    "data_quality_dimension",
    "notes",
    "domain",
    "route_to_owners",
]
_TRIAGE_CHOICES = [(value, label.capitalize()) for value, label in spec.Triage.choices]


class MonitorForm(forms.Form):
    """A kind's form adds its own fields, and extends `fill` to put them on the monitor."""

    audiences = forms.ModelMultipleChoiceField(Audience.objects.none(), required=False)
    failure_audiences = forms.ModelMultipleChoiceField(Audience.objects.none(), required=False)
    route_to_owners = forms.BooleanField(
        label="Send each failure to its owner",
        required=False,
        help_text="A failure goes to the audiences that answer for its owner. "
        "The audiences above get the other failures, and escalations.",
    )
    notes = forms.CharField(
        required=False,
        max_length=spec.MAX_NOTES_LENGTH,
        widget=forms.Textarea({"rows": 2}),
        help_text="Sent with each alert. For example, a link to a runbook or the name of the owning team.",
    )
    grouping = forms.ChoiceField(
        required=False, choices=[(mode, text.title) for mode, text in spec.GROUPING_MODES.items()]
    )
    max_hours = forms.FloatField(
        label="Group for (hours)", required=False, min_value=0.01, max_value=spec.MAX_GROUPING_HOURS
    )
    renotify_every_hours = forms.FloatField(
        label="Remind every (hours)",
        required=False,
        min_value=0,
        max_value=spec.MAX_GROUPING_HOURS,
        help_text="0 means never.",
    )
    name = forms.CharField(label="Title", max_length=spec.MAX_NAME_LENGTH)
    description = forms.CharField(required=False, max_length=spec.MAX_NAME_LENGTH)
    tags = ListField(
        required=False, help_text='Separate tags with commas. Put "quotes" around a tag that has a comma.'
    )
    priority = forms.ChoiceField(required=False, choices=[("", "None"), *spec.Priority.choices])
    data_quality_dimension = forms.ChoiceField(
        required=False, choices=[("", "None"), *spec.Dimension.choices]
    )

    def __init__(self, user: AnyUser, monitor: Monitor, data: Any = None, **kwargs: Any) -> None:
        super().__init__(data, **kwargs)
        self.user, self.monitor = user, monitor
        self.is_new = monitor._state.adding
        self.is_unpublished = self.is_new or monitor.status == Monitor.Status.DRAFT
        state = "a draft" if self.is_unpublished else "published"
        self.hidden_state = {"state": HiddenState(state, f"The monitor is now {state}.")}
        self.may_publish = may_publish(user, monitor)
        # A user who edits by a grant may be unable to see the monitor's domain. It then stays as it is.
        if self.is_new or scope_of(user).all_domains or monitor.domain_id in scope_of(user).domain_ids:
            self.fields["domain"] = domain_field(user)
        self.offered_audiences = visible(user, Audience)
        for name in ("audiences", "failure_audiences"):
            set_choices(self.fields[name], self.offered_audiences)
        for audience in self.offered_audiences:
            self.fields[f"triage_{audience.pk}"] = forms.MultipleChoiceField(
                label=f"Triage priorities for {audience}", choices=_TRIAGE_CHOICES, required=False
            )
            self.fields[f"escalate_{audience.pk}"] = forms.IntegerField(
                label=f"Minutes before escalating to {audience}",
                required=False,
                min_value=1,
                max_value=spec.MAX_ESCALATION_MINUTES,
            )
        self.stored_links = list(MonitorAudience.objects.filter(monitor=monitor.pk))
        self.initial = {**self._stored_values(), **self.initial}

    @classmethod
    def initial_from_query(cls, user: AnyUser, monitor: Monitor, query: Mapping[str, Any]) -> dict[str, Any]:
        """Initial values for a new monitor, from a link such as `/monitors/add/job/?job=ID`."""
        return {}

    @property
    def publishes(self) -> bool:
        return self.is_unpublished and "draft" not in self.data

    @property
    def audience_rows(self) -> list[dict[str, Any]]:
        """The chosen audiences come first."""
        chosen, on_failure = (
            set(map(str, self[name].value() or ())) for name in ("audiences", "failure_audiences")
        )
        rows = []
        for audience in self.offered_audiences:
            pk = str(audience.pk)
            triage, escalation = self[f"triage_{pk}"], self[f"escalate_{pk}"]
            rows.append(
                {
                    "id": pk,
                    "name": audience.name,
                    "is_chosen": pk in chosen,
                    "is_failure_audience": pk in on_failure,
                    "triage_boxes": _triage_boxes(triage),
                    "minutes": escalation.value() or "",
                    "has_bad_minutes": escalation.name in self.errors,
                    "errors": [*self.errors.get(triage.name, ()), *self.errors.get(escalation.name, ())],
                }
            )
        return sorted(rows, key=lambda row: not row["is_chosen"])

    def clean(self) -> Any:
        """Drops the errors of fields that the page hides, since the user could not correct them."""
        chosen = self.cleaned_data.get("audiences", ())
        hidden = [
            f"{prefix}_{audience.pk}"
            for audience in self.offered_audiences
            if audience not in chosen
            for prefix in ("triage", "escalate")
        ]
        if self.cleaned_data.get("grouping") != "group_into_open_alert":
            hidden += ["max_hours", "renotify_every_hours"]
        for name in hidden:
            self.errors.pop(name, None)

    def fill(self) -> Monitor:
        """Puts the values of a valid form on the monitor, and saves nothing."""
        monitor, values = self.monitor, self.cleaned_data
        for name in _MODEL_FIELDS:
            if name in self.fields:
                setattr(monitor, name, values[name])
        monitor.notes = monitor.notes.replace("\r\n", "\n")
        monitor.grouping = {"mode": values["grouping"] or None}
        if values["grouping"] == "group_into_open_alert":
            hours = {name: values[name] for name in ("max_hours", "renotify_every_hours")}
            monitor.grouping |= {name: value or -1 for name, value in hours.items() if value is not None}
        if self.is_unpublished:
            monitor.status = Monitor.Status.ENABLED if self.publishes else Monitor.Status.DRAFT
        return monitor

    def links(self) -> list[MonitorAudience]:
        """The unsaved links to the chosen audiences."""
        values, links = self.cleaned_data, []
        for audience in values["audiences"]:
            limits = [(values[f"triage_{audience.pk}"], values[f"escalate_{audience.pk}"])]
            # The API can link an audience twice. The form shows the first link, and keeps the others.
            stored = [link for link in self.stored_links if link.audience_id == audience.pk]
            limits += [(link.triage_priorities, link.escalate_after_minutes) for link in stored[1:]]
            links += [
                MonitorAudience(
                    monitor=self.monitor,
                    audience=audience,
                    triage_priorities=priorities,
                    escalate_after_minutes=minutes,
                )
                for priorities, minutes in limits
            ]
        return links

    def warnings_after_save(self) -> list[str]:
        """Messages to show once, on the page that follows the save."""
        return []

    def _stored_values(self) -> dict[str, Any]:
        monitor, grouping = self.monitor, spec.Grouping.model_validate(self.monitor.grouping)
        values = {name: getattr(monitor, name) for name in _MODEL_FIELDS}
        if self.is_new:
            values["route_to_owners"] = any(audience.owners for audience in self.offered_audiences)
        for link in reversed(self.stored_links):
            values[f"triage_{link.audience_id}"] = link.triage_priorities
            values[f"escalate_{link.audience_id}"] = link.escalate_after_minutes
        return values | {
            "audiences": [link.audience_id for link in self.stored_links],
            "failure_audiences": list(monitor.failure_audiences.values_list("pk", flat=True)),
            "grouping": grouping.mode or "",
            "max_hours": f"{grouping.max_hours:g}",
            "renotify_every_hours": f"{max(grouping.renotify_every_hours, 0):g}",
        }


def _triage_boxes(field: forms.BoundField) -> str:
    """Built in Python, because a template would be slow for the four boxes of each of 200 audiences."""
    checked = field.value() or ()
    return format_html_join(
        "",
        '<label><input class="form-check-input m-0" type="checkbox" name="{}" value="{}"{}>{}</label>',
        ((field.name, value, " checked" * (value in checked), label) for value, label in _TRIAGE_CHOICES),
    )
