from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import ValidationError
from django.db.models import Exists, OuterRef, Prefetch, QuerySet, Value
from django.db.models.functions import Coalesce
from django.http import QueryDict
from django.urls import path
from django.utils import timezone

from access.gate import permitted, visible
from access.models import AnyUser
from alerts.models import Silence
from alerts.silences import effect_of, end_silence, save_silence
from alerts.weekly_hours import Weekday
from common.time import time_zone_choices
from jobs.models import Job
from lineage.filters import TableSearch
from lineage.models import Table
from monitors.config import current_monitor_config
from monitors.models import Monitor
from tocsin.shared.text import one_line
from ui.filters import Search
from ui.forms import domain_field
from ui.pages import ActionPage, FormPage, ListPage

HOURS = [(1, "1 hour"), (4, "4 hours"), (12, "12 hours"), (24, "1 day"), (72, "3 days"), (168, "1 week")]
RECURRING = 0
WEEKLY_FIELDS = ("repeat_on", "repeat_from", "repeat_until", "time_zone")
MAX_CHOICES = 50
NEVER = datetime(9999, 1, 1, tzinfo=UTC)
AT_THE_END = "each alert that is still open and not acknowledged notifies once."


def _time_field(label: str, hint: str) -> forms.DateTimeField:
    widget = forms.DateTimeInput({"type": "datetime-local"})
    return forms.DateTimeField(label=label, help_text=hint, required=False, widget=widget)


def _clock_field(label: str, hint: str = "") -> forms.TimeField:
    widget = forms.TimeInput({"type": "time"}, "%H:%M")
    return forms.TimeField(label=label, help_text=hint, required=False, widget=widget)


def _label(row: object, parent: object) -> str:
    return f"{row} · {parent}" if parent else str(row)


class SilenceForm(forms.Form):
    tag = forms.CharField(label="Jobs with the tag", required=False, max_length=200)
    hours = forms.TypedChoiceField(
        label="For",
        choices=[*HOURS, (RECURRING, "The same hours every week")],
        coerce=int,
        initial=4,
        widget=forms.RadioSelect,
    )
    repeat_on = forms.MultipleChoiceField(
        label="On", choices=Weekday.choices, required=False, widget=forms.CheckboxSelectMultiple
    )
    repeat_from = _clock_field("From")
    repeat_until = _clock_field("Until", "An earlier time is on the next day.")
    time_zone = forms.ChoiceField(choices=time_zone_choices, required=False)
    starts_at = _time_field("Start", "Leave it empty to start now.")
    ends_at = _time_field("End", "It replaces the length above. Weekly hours need no end.")
    reason = forms.CharField(max_length=500, help_text="Shown on every alert that it holds back.")

    def __init__(self, user: AnyUser, query: QueryDict, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.query = query
        self.initial = {name: query.get(name) for name in ("job", "table", "tag", "monitor")}
        self.initial["time_zone"] = timezone.get_current_timezone_name()
        self.searches_without_match: set[str] = set()
        self._add_select("job", visible(user, Job), Search("name"), "search", "integration")
        self._add_select("table", visible(user, Table), TableSearch(), "table_search", "warehouse")
        self.fields[
            "table"
        ].help_text = "For the monitors that measure it. A failed job or dbt test still pages."
        monitors = visible(user, Monitor).only("name", "domain").order_by("name")
        self.fields["monitor"] = monitor = forms.ModelChoiceField(monitors, required=False)
        monitor.widget.choices = [("", "Any monitor"), *monitors.values_list("pk", "name")]
        self.fields["domain"] = domain_field(user, help_text="It holds back only this domain's monitors.")

    def clean(self) -> None:
        values = self.cleaned_data
        if values.get("hours") != RECURRING:
            for name in WEEKLY_FIELDS:
                values.pop(name, None)
        elif values.get("repeat_on") == []:
            self.add_error("repeat_on", "Choose at least one day.")

    def _add_select(self, name: str, rows: QuerySet, search: Search, parameter: str, parent: str) -> None:
        """There may be too many rows for one select, so it has the chosen row and the first that match."""
        rows, words = rows.select_related(parent), one_line(self.query.get(parameter, ""))
        found = list(search.filter(rows, words).order_by("name", "id")[:MAX_CHOICES])
        chosen = []
        with suppress(ValidationError):
            chosen = list(rows.filter(pk=self.data.get(name) or self.initial[name] or ""))
        if words and not found:
            self.searches_without_match.add(name)
        elif words and not set(chosen) & set(found):
            self.initial[name] = found[0].pk
        choices = {row.pk: _label(row, getattr(row, parent)) for row in [*chosen, *found]}
        self.fields[name] = field = forms.ModelChoiceField(rows, required=False)
        field.widget.choices = [("", f"Any {name}"), *choices.items()]


class SilenceList(ListPage):
    model = Silence
    ordering = ("-last_moment", "-id")
    template_name = "alerts/silences.html"

    def filtered(self) -> QuerySet[Silence]:
        own, user = Silence.objects.filter(pk=OuterRef("pk")), self.request.user
        may_end = Exists(permitted(user, "change", own)) | Exists(permitted(user, "delete", own))
        # With joins, the database would join every silence that has ever existed before it sorts them.
        monitors = Prefetch("monitor", Monitor.with_deleted.defer("selection"))
        silences = super().filtered().prefetch_related("job", "table", monitors, "domain", "created_by")
        return silences.annotate(may_end=may_end, last_moment=Coalesce("ends_at", Value(NEVER)))

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        context, config = super().get_context_data(**kwargs), current_monitor_config()
        return {**context, "rows": [(silence, effect_of(silence, config)) for silence in context["page"]]}


class AddSilence(FormPage):
    model = Silence
    form_class = SilenceForm
    template_name = "alerts/silence_form.html"
    submit_label = "Silence"

    def get_form_kwargs(self) -> dict[str, Any]:
        return {**super().get_form_kwargs(), "user": self.request.user, "query": self.request.GET}

    def save(self, form: SilenceForm) -> str:
        values = dict(form.cleaned_data)
        length = timedelta(hours=values.pop("hours"))
        values["starts_at"] = values["starts_at"] or timezone.now()
        try:
            values["ends_at"] = values["ends_at"] or (values["starts_at"] + length if length else None)
        except OverflowError:
            raise ValidationError({"starts_at": "That is too far away."}) from None
        effect = effect_of(save_silence(self.request.user, Silence(**values)), current_monitor_config())
        if effect.warnings:
            messages.warning(self.request, " ".join(["Silence added.", *effect.warnings]))
        else:
            when = "When it ends" if length else "Each time its hours end"
            messages.success(self.request, f"Silence added. {when}, {AT_THE_END}")
        return "/silences/"


class EndSilence(ActionPage):
    model = Silence
    action = "view"  # `end_silence` checks the right to change or delete it

    def act(self) -> str:
        end_silence(self.request.user, self.object)
        messages.success(self.request, "Silence ended.")
        return "/silences/"


urlpatterns = [
    path("silences/", SilenceList.as_view(), name="silences"),
    path("silences/add/", AddSilence.as_view(), name="silence-add"),
    path("silences/<uuid:pk>/end/", EndSilence.as_view(), name="silence-end"),
]
