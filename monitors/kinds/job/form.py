"""The form of a job monitor. The picker inside it is in `picker.py`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import pydantic
from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest

from access.gate import in_domain, permitted, visible
from access.models import AnyUser
from jobs.conditions import Condition
from jobs.models import Integration, Job
from monitors.forms import MonitorForm
from monitors.kinds.job.spec import MAX_PICKS, JobRef, Selection
from monitors.kinds.job.wording import summarize_selection
from monitors.models import Monitor, MonitorAudience
from ui.forms import ListField, find_row

# The picker's text boxes. Their text is not part of the selection until the user presses Add.
TEXT_BOXES = ("new_tags", "new_projects", "new_schemas", "new_tables")
CONDITION_HINTS = {
    Condition.JOB_FAILURE: "A run fails or times out.",
    Condition.TASK_FAILURE: "A task's last try fails, even if the run succeeds.",
    Condition.IMPORT_ERROR: "Airflow cannot import the DAG's file.",
    Condition.MODEL_ERROR: "A model fails to build.",
    Condition.SNAPSHOT_ERROR: "A snapshot fails.",
    Condition.SEED_ERROR: "A seed fails to load.",
    Condition.TEST_FAILURE: "A test fails, or cannot run.",
    Condition.TEST_WARNING: "A test or a freshness check warns.",
    Condition.SOURCE_FRESHNESS: "A source is past its error threshold.",
    Condition.RUN_ERROR: "dbt fails, but no model or test does.",
    Condition.CHECK_FAILURE: "A posted check or an OpenLineage assertion fails.",
    Condition.JOB_LATE: "A job misses its schedule, or its usual time.",
    Condition.JOB_SLOW: "A run takes much longer than usual.",
    Condition.SLA_MISS: "A job with an SLA starts or ends late. Job late and Job slow include this.",
}


class HiddenSelectionField(forms.CharField):
    """The whole selection as JSON, so that it includes the jobs that the picker is not showing."""

    widget = forms.HiddenInput
    user: AnyUser

    def in_words(self, value: str) -> str:
        return summarize_selection(self.user, self.clean(value))

    def clean(self, value: Any) -> Selection:
        try:
            return Selection.model_validate_json(super().clean(value) or "{}")
        except pydantic.ValidationError:
            raise ValidationError(
                f"The selection cannot be read, or holds more than {MAX_PICKS:,} jobs."
            ) from None


class JobMonitorForm(MonitorForm):
    integration = forms.ModelChoiceField(Integration.objects.none(), empty_label="Choose…")
    selection = HiddenSelectionField(label="Jobs", required=False)
    conditions = forms.MultipleChoiceField(error_messages={"required": "Choose at least one condition."})
    new_tags = ListField(label="Tag rule", required=False, max_length=5000)
    new_tags_operator = forms.ChoiceField(required=False, choices=[("HAS_ANY", "any"), ("HAS_ALL", "all")])
    new_projects = ListField(label="Project rule", required=False, max_length=5000)
    new_schemas = ListField(label="Database or schema", required=False, max_length=5000)
    new_tables = ListField(label="Tables", required=False, max_length=100_000)

    def __init__(self, user: AnyUser, monitor: Monitor, data: Any = None, **kwargs: Any) -> None:
        """Sets the chosen domain and integration on the monitor, since the other fields depend on them."""
        super().__init__(user, monitor, data, **kwargs)
        fields: dict[str, Any] = self.fields
        fields["selection"].user = user
        domain_field, integration_field = fields.get("domain"), fields["integration"]
        if domain_field:
            if self.is_new and domain_field.required and not self.initial["domain"]:
                self.initial["domain"] = domain_field.queryset.first()
            monitor.domain = self.value_of("domain")
        integration_field.label_from_instance = lambda row: f"{row.name} ({row.get_type_display()})"
        integration_field.queryset = self._offered_integrations()
        # After Back, a browser would restore these two, but not the jobs that belong with them.
        for field in filter(None, (domain_field, integration_field)):
            field.widget.attrs["autocomplete"] = "off"
        if self.is_new:
            if not self.initial.get("integration") and len(integration_field.queryset) == 1:
                self.initial["integration"] = integration_field.queryset[0].pk
            monitor.integration = self.value_of("integration")
        else:
            integration_field.disabled, self.initial["integration"] = True, monitor.integration_id
        self.offered_conditions = monitor.integration.traits.conditions if monitor.integration else []
        fields["conditions"].choices = [(offered.value, offered.label) for offered in self.offered_conditions]
        self.initial.setdefault("conditions", monitor.conditions or self.offered_conditions)
        self.stored_selection = monitor.parsed_selection.model_dump_json(exclude_defaults=True)
        self.initial.setdefault("selection", self.stored_selection)

    @classmethod
    def initial_from_query(cls, user: AnyUser, monitor: Monitor, query: Mapping[str, Any]) -> dict[str, Any]:
        if not (job := find_row(visible(user, Job), query.get("job"))):
            return {"integration": query.get("integration")}
        selection = Selection(jobs=[JobRef(id=job.pk)]).model_dump_json(exclude_defaults=True)
        return {
            "integration": str(job.integration_id),
            "selection": selection,
            "name": f"{job.name} failures",
        }

    @property
    def condition_rows(self) -> list[tuple[Condition, str, bool]]:
        checked = self["conditions"].value()
        return [
            (condition, CONDITION_HINTS[condition], condition in checked)
            for condition in self.offered_conditions
        ]

    @cached_property
    def outside_domain(self) -> str:
        """A message, if the integration has no job in the chosen domain."""
        domain, integration = self.monitor.domain, self.monitor.integration
        if not (domain and integration) or in_domain(domain, Integration.objects.filter(pk=integration.pk)):
            return ""
        other = "domain or integration" if self.is_new else "domain"
        return f"{integration} has no job in this domain. Choose another {other}."

    def shown_selection(self) -> Selection:
        if self["selection"].value() == self.stored_selection:
            return self.monitor.parsed_selection  # It can be large, and is parsed already.
        return self.value_of("selection") or Selection()

    def value_of(self, name: str) -> Any:
        """The cleaned value of one field, or None if it is invalid. Other fields may be unfinished."""
        with suppress(ValidationError):
            return self.fields[name].clean(self[name].value())
        return None

    def clean(self) -> Any:
        super().clean()
        if self.is_new and self.outside_domain:
            self.add_error("integration", self.outside_domain)
        for name in TEXT_BOXES:
            if typed := ", ".join(self.cleaned_data.get(name, ())):
                self.add_error(name, f"“{typed}” is typed but not added. Add it, or clear the box.")
        # If the picker's script did not run, the radio buttons have changed but the selection has not.
        selection, scope = self.cleaned_data.get("selection"), self.data.get("scope")
        if selection and scope and (scope == "all") != selection.all_jobs:
            self.add_error("selection", "Your last choice did not reach Tocsin. Check the jobs below.")

    def fill(self) -> Monitor:
        selection = self.cleaned_data["selection"]
        if selection.all_jobs:
            selection.filters, selection.jobs = [], []
        self.monitor.selection, self.monitor.conditions = selection.stored(), self.cleaned_data["conditions"]
        return super().fill()

    def _offered_integrations(self) -> QuerySet[Integration]:
        if not self.is_new:
            return Integration.objects.filter(monitors=self.monitor)
        integrations = visible(self.user, Integration)
        offered = in_domain(self.monitor.domain, integrations)
        # When the domain changes, the chosen one stays listed, so that another does not silently replace it.
        chosen = find_row(integrations, self.data.get("integration") or self.initial.get("integration"))
        return integrations.filter(Q(pk__in=offered.values("pk")) | Q(pk=chosen.pk)) if chosen else offered


def edited_monitor(request: HttpRequest) -> Monitor:
    """The job monitor that the form's hidden `monitor` field names, or a new one."""
    editable = permitted(request.user, "change", Monitor.objects.filter(type="job"))
    try:
        monitor = forms.ModelChoiceField(editable, required=False).clean(request.POST.get("monitor"))
    except ValidationError:
        raise Http404 from None
    return monitor or Monitor(type="job")


def posted_monitor(request: HttpRequest) -> tuple[Monitor, list[MonitorAudience]]:
    """The unsaved monitor in a form, for a backtest. It may lack a title, and the text boxes are ignored."""
    data = request.POST.copy()
    for name in (*TEXT_BOXES, "scope"):
        data.pop(name, None)
    form = JobMonitorForm(request.user, edited_monitor(request), data)
    form.fields["name"].required = False
    if not form.is_valid():
        raise ValidationError([f"{form[name].label}: {errors[0]}" for name, errors in form.errors.items()])
    monitor = form.fill()
    monitor.name, monitor.status = monitor.name or "This monitor", Monitor.Status.ENABLED
    monitor.clean()
    return monitor, form.links()
