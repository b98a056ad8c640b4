"""The job picker in the monitor form.

Its logic runs on the server: each click posts the whole form, and the reply is the picker with its new
selection. `static/monitors/picker.js` sends the clicks.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import path
from django.views.decorators.http import require_GET, require_POST

from access.gate import require, visible
from access.models import AnyUser
from common.validation import parse_json_field
from jobs.models import Integration, Job, JobTag
from lineage.models import Table
from monitors.kinds.job.covered_jobs import MonitorJobs
from monitors.kinds.job.form import TEXT_BOXES, JobMonitorForm, edited_monitor
from monitors.kinds.job.spec import JobRef, JobSelector, Selection, TableSelector
from monitors.kinds.job.wording import describe_selection
from monitors.models import Monitor
from monitors.spec import StrictModel
from ui.forms import quote_item
from ui.pagination import Page

JOBS_ON_A_PAGE = 10
MAX_CHIPS = 100
MAX_SUGGESTIONS = 20
_REMOVABLE_LISTS = ("filters", "jobs", "exclusions", "table_filters", "table_exclusions")


class Chip(NamedTuple):
    """One removable item of the selection."""

    key: str
    text: str


@dataclass
class Picker:
    request: HttpRequest
    form: JobMonitorForm
    selection: Selection
    errors: list[str] = field(default_factory=list)
    counted: tuple[str, int] | None = None  # after Count: the rule's key and its number of jobs
    box: str = ""  # after Add: the name of its text box

    @classmethod
    def for_form(cls, request: HttpRequest, form: JobMonitorForm) -> "Picker":
        return cls(request, form, form.shown_selection())

    @property
    def state(self) -> str:
        return self.selection.model_dump_json(exclude_defaults=True)

    @property
    def is_about_tables(self) -> bool:
        """Whether the last click was under Limit to tables. Errors and warnings are then shown there."""
        return self.box in ("new_schemas", "new_tables")

    @property
    def warnings(self) -> list[str]:
        return [] if self.form.outside_domain else self.jobs.warnings

    @cached_property
    def jobs(self) -> MonitorJobs:
        return MonitorJobs(self.request.user, self.form.monitor).with_selection(self.selection)

    @cached_property
    def available(self) -> Page:
        return self._page("available", self.jobs.available)

    @cached_property
    def selected(self) -> Page:
        return self._page("selected", self.jobs.covered)

    @cached_property
    def chips(self) -> dict[str, list[Chip]]:
        selection = self.selection
        uncovered = self.jobs.uncovered_picks
        text = describe_selection(self.request.user, selection, [])

        def chips_of(part: str, texts: list[str], prefix: str = "") -> list[Chip]:
            pairs = zip(getattr(selection, part), texts, strict=True)
            return [Chip(_item_key(part, item), prefix + item_text) for item, item_text in pairs]

        rules, exclusions = chips_of("filters", text.rules), []
        unlisted = self._job_chips(
            "jobs", [ref for ref in selection.jobs if not ref.id or ref.id in uncovered]
        )
        for rule, chip in zip(selection.exclusions, chips_of("exclusions", text.exclusions), strict=True):
            exclusions += self._job_chips("excluded", rule.jobs) if rule.jobs and not rule.negated else [chip]
        tables = chips_of("table_filters", text.tables)
        tables += chips_of("table_exclusions", text.table_exclusions, "Except: ")
        if selection.all_jobs:
            rules, unlisted = [Chip("all", "All jobs in the integration")], []
        return {"rules": rules, "unlisted": unlisted, "exclusions": exclusions, "tables": tables}

    def handle_click(self, action: str, value: str) -> None:
        """Works on a copy, so that the selection stays as it was if this raises."""
        # A deep copy of 5,000 picks is slow, and no click edits a pick itself.
        jobs, selection = self.jobs, self.selection.model_copy(update={"jobs": []}).model_copy(deep=True)
        selection.jobs = list(self.selection.jobs)
        match action:
            case "check":
                _check_jobs(jobs, selection, _jobs_with_ids(jobs.in_domain, value))
            case "uncheck":
                for job in _jobs_with_ids(jobs.in_domain, value):
                    _uncheck_job(jobs, selection, job)
            case "remove":
                _remove_item(selection, value)
            case "add" if value in TEXT_BOXES:
                self.box, names = value, (value, "new_tags_operator")
                _add_typed(
                    selection, {name: self.form.fields[name].clean(self.form[name].value()) for name in names}
                )
            case "scope":
                selection.all_jobs = value == "all"
            case "join":
                selection.filters_joiner = "AND" if value == "AND" else "OR"
            case "count":
                rules = {_item_key("filters", rule): [rule] for rule in selection.filters}
                alone = Selection(all_jobs=value == "all", filters=rules.get(value, []))
                self.counted = value, jobs.with_selection(alone).count
        self.selection = parse_json_field(Selection, selection.stored(), "selection")
        del self.jobs

    def _page(self, side: str, jobs: QuerySet[Job]) -> Page:
        search = self.request.POST.get(f"search_{side}", "")
        return self.jobs.page(self.request, jobs, search, JOBS_ON_A_PAGE, side)

    def _job_chips(self, part: str, refs: list[JobRef]) -> list[Chip]:
        shown = refs[-MAX_CHIPS:]
        names = describe_selection(self.request.user, Selection(jobs=shown)).picks
        chips = [Chip(_item_key(part, ref), name) for ref, name in zip(shown, names, strict=True)]
        return [*chips, Chip("", f"and {len(refs) - len(shown):,} more")] if len(refs) > len(shown) else chips


class SuggestionForm(forms.Form):
    kind = forms.ChoiceField(choices=[(box, box) for box in ("new_tags", "new_projects", "new_schemas")])
    integration = forms.UUIDField()
    typed = forms.CharField(required=False)


@require_POST
def picker_view(request: HttpRequest) -> HttpResponse:
    monitor = edited_monitor(request)
    if monitor._state.adding:
        require(request.user, "add", Monitor)
    form, action = JobMonitorForm(request.user, monitor, request.POST), request.POST.get("do", "")
    if action == "source" or not monitor.integration:
        return _render_steps(request, form)
    picker = Picker.for_form(request, form)
    try:
        picker.handle_click(action, request.POST.get("value", ""))
    except ValidationError as error:
        picker.errors = [message.rpartition("]: ")[2] for message in error.messages]
    return render(request, "monitors/job/picker.html", {"form": form, "picker": picker})


@require_GET
def suggestions_view(request: HttpRequest) -> HttpResponse:
    """Completes the text after the last comma in one of the picker's text boxes."""
    form, options = SuggestionForm(request.GET), []
    if form.is_valid():
        before, comma, word = form.cleaned_data["typed"].rpartition(",")
        integrations = visible(request.user, Integration).filter(pk=form.cleaned_data["integration"])
        names = _suggest(request.user, form.cleaned_data["kind"], integrations, word.strip(' "')[:200])
        options = [f"{before}{comma and ', '}{quote_item(name)}" for name in names[:MAX_SUGGESTIONS]]
    return render(request, "monitors/job/suggestions.html", {"options": options})


def _render_steps(request: HttpRequest, posted: JobMonitorForm) -> HttpResponse:
    """Draws the first three steps again, after the domain or the integration has changed.

    The form is unbound, so that it shows no errors. A new integration clears the selection.
    """
    monitor, note = posted.monitor, ""
    initial: dict[str, Any] = {"domain": monitor.domain, "integration": monitor.integration_id}
    if request.POST.get("shown_integration") == str(monitor.integration_id):
        initial |= {name: posted[name].value() for name in ("selection", "conditions")}
    else:
        initial["selection"] = '{"all_jobs":true}'
        if posted.value_of("selection") not in (Selection(), Selection(all_jobs=True)):
            note = "The jobs and rules that you had chosen were for the other integration, and were cleared."
    form = JobMonitorForm(request.user, monitor, initial=initial)
    context = {"form": form, "picker": Picker.for_form(request, form), "note": note}
    return render(request, "monitors/job/steps.html", context)


def _suggest(user: AnyUser, box: str, integrations: QuerySet, word: str) -> Any:
    jobs = visible(user, Job).filter(integration__in=integrations, is_active=True)
    if box == "new_tags":
        tags = JobTag.objects.filter(job__in=jobs, tag__contains=word.casefold())
        return tags.order_by("tag").values_list("tag", flat=True).distinct()
    if box == "new_projects":
        jobs = jobs.filter(project__icontains=word).exclude(project="")
        return jobs.order_by("project").values_list("project", flat=True).distinct()
    schemas = (
        visible(user, Table).exclude(database="").order_by().values_list("database", "schema").distinct()
    )
    names = {name for database, schema in schemas for name in (database, f"{database}:{schema}")}
    return sorted(name for name in names if word.casefold() in name.casefold())


# What each click does to the selection


def _jobs_with_ids(jobs: QuerySet[Job], ids: str) -> list[Job]:
    choice = forms.ModelMultipleChoiceField(jobs, error_messages={"invalid_choice": "There is no such job."})
    return list(choice.clean(ids.split()[:JOBS_ON_A_PAGE]))


def _item_key(part: str, item: StrictModel) -> str:
    """Identifies an item of one of the selection's lists by its content, since its position can change."""
    return f"{part}-{sha256(item.model_dump_json().encode()).hexdigest()[:16]}"


def _check_jobs(jobs: MonitorJobs, selection: Selection, checked: list[Job]) -> None:
    """Removes each job's exclusion. If no rule selects the job, it also picks it."""
    ids = {job.pk for job in checked}
    _remove_excluded_jobs(selection, lambda ref: ref.id in ids)
    monitor, picked = jobs.with_selection(selection).compiled, {ref.id for ref in selection.jobs}
    missing = [job for job in checked if not monitor.covers(job) and not monitor.selects_by_rule(job)]
    selection.jobs += [JobRef(id=job.pk) for job in missing if job.pk not in picked]


def _uncheck_job(jobs: MonitorJobs, selection: Selection, job: Job) -> None:
    """Removes the job's pick. If a rule still covers the job, it also excludes it."""
    selection.jobs = [ref for ref in selection.jobs if ref.id != job.pk]
    if not jobs.with_selection(selection).compiled.covers(job):
        return
    if selection.exclusions_joiner == "AND" and len(selection.exclusions) > 1:
        raise ValidationError("These exclusions apply only together, so one job cannot be added to them.")
    selection.exclusions_joiner = "OR"
    if by_job := next((rule for rule in selection.exclusions if rule.jobs and not rule.negated), None):
        by_job.jobs.append(JobRef(id=job.pk))
    else:
        selection.exclusions.append(JobSelector(type="JOB_MCON", jobs=[JobRef(id=job.pk)]))


def _remove_item(selection: Selection, key: str) -> None:
    """An item that is already gone is no error."""
    _remove_excluded_jobs(selection, lambda ref: _item_key("excluded", ref) == key)
    if (part := key.partition("-")[0]) in _REMOVABLE_LISTS:
        setattr(selection, part, [item for item in getattr(selection, part) if _item_key(part, item) != key])


def _remove_excluded_jobs(selection: Selection, should_remove: Callable[[JobRef], bool]) -> None:
    for rule in selection.exclusions:
        if not rule.negated:
            rule.jobs = [ref for ref in rule.jobs if not should_remove(ref)]
    selection.exclusions = [rule for rule in selection.exclusions if rule.type != "JOB_MCON" or rule.jobs]


def _add_typed(selection: Selection, typed: dict[str, Any]) -> None:
    """Adds the rules and table limits from the picker's text boxes."""
    rules: list[dict[str, Any]] = []
    if tags := typed.get("new_tags"):
        operator = typed.get("new_tags_operator") or "HAS_ANY"
        rules.append({"type": "JOB_TAG", "job_tags": tags, "job_tags_operator": operator})
    rules += [{"type": "DBT_PROJECT", "dbt_projects": [name]} for name in typed.get("new_projects", [])]
    limits = [TableSelector.for_place(name).stored() for name in typed.get("new_schemas", [])]
    limits += [{"type": "FULL_TABLE_ID", "full_table_id": name} for name in typed.get("new_tables", [])]
    added = parse_json_field(Selection, {"filters": rules, "table_filters": limits}, "selection")
    selection.filters += [rule for rule in added.filters if rule not in selection.filters]
    selection.table_filters += [
        limit for limit in added.table_filters if limit not in selection.table_filters
    ]


urlpatterns = [
    path("monitors/picker/", picker_view, name="monitor-picker"),
    path("monitors/picker/suggestions/", suggestions_view, name="monitor-suggestions"),
]
