"""Makes a namespace match its YAML files: first a plan that writes nothing, then one short transaction."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction

from access.gate import guarded_write, may, require, scope_of
from access.models import AnyUser
from common.db.locks import transaction_lock
from common.validation import Conflict
from monitors.as_code.audiences import AudiencePlan
from monitors.as_code.diagnostics import Diagnostics, InvalidConfig
from monitors.as_code.lookup import NameLookup
from monitors.as_code.monitors import MonitorPlan
from monitors.as_code.sections import Sections
from monitors.as_code.slas import SlaPlan
from monitors.kinds import DEFAULT_KIND, get_kind
from monitors.models import Monitor, Namespace

MAX_DEFAULT_LENGTH = 200
MAX_SQL_LENGTH = 10_000_000


@dataclass
class NamespaceFiles:
    """One namespace's files, merged by the client."""

    namespace: str
    config: Any  # everything under `montecarlo:`
    places: Mapping[str, str] = field(default_factory=dict)  # `file:line`, by the path of a key
    default_domain: str = ""
    default_resource: str = ""
    skip_unsupported: bool = False  # leaves out the monitors that Tocsin cannot take, and applies the rest


class NamespacePlan:
    """The changes that would make a namespace match its files."""

    def __init__(self, user: AnyUser, files: NamespaceFiles, *, omits_recipients: bool = False) -> None:
        """Raises `InvalidConfig` with all the errors that it finds.

        With `omits_recipients`, as in a backtest, an audience that lists no recipient may still have some.
        """
        self.namespace = namespace = find_namespace(user, files.namespace)
        self.diagnostics = diagnostics = Diagnostics(files.places)
        lookup = NameLookup(user, files.default_domain, files.default_resource)
        sections = Sections(files.config, diagnostics)
        _check_size(files, sections)
        self.audiences = AudiencePlan(namespace, lookup, diagnostics, sections)
        self.monitors = MonitorPlan(namespace, lookup, diagnostics, sections, self.audiences.to_delete)
        self.slas = SlaPlan(namespace, lookup, diagnostics, sections)
        if [section for section, entries in sections.entries.items() if entries] == ["sla"]:
            # An SLA names no domain, so a namespace of SLAs alone gets the default one.
            with diagnostics.reading("sla"):
                namespace.domain = lookup.domain([])
        self.left_out = sections.left_out
        explained = {problem for entry in self.left_out for problem in entry.problems}
        mistakes = [error for error in diagnostics.errors if error not in explained]
        if errors := mistakes if files.skip_unsupported else diagnostics.errors:
            raise InvalidConfig(errors, can_skip=not mistakes)
        diagnostics.errors.clear()
        unknown = self.audiences.declared_ids if omits_recipients else set()
        self.monitors.add_warnings(self.audiences.with_recipients | unknown)
        self.slas.add_warnings(self.monitors.pairs)
        self.changes = [*self.audiences.changes, *self.monitors.changes, *self.slas.changes]

    @property
    def deletions(self) -> set[str]:
        return {change.label for change in self.changes if change.action == "delete"}

    def save(self) -> None:
        self.audiences.save()
        self.diagnostics.raise_errors()
        self.monitors.save()
        self.slas.save()
        self.audiences.delete()


def apply(
    user: AnyUser, files: NamespaceFiles, *, dry_run: bool = False, may_delete: Collection[str] | None = None
) -> NamespacePlan:
    """`may_delete` has the labels of the deletions that the user agreed to. None allows any deletion."""
    plan = NamespacePlan(user, files)
    if not dry_run and may_delete is not None and (unagreed := plan.deletions - set(may_delete)):
        raise Conflict(f"Nothing was applied, since this would also delete: {', '.join(sorted(unagreed))}.")
    if plan.changes:
        with editing_namespace(user, plan.namespace, dry_run):
            plan.save()
    if not dry_run and may(user, "change", plan.namespace):
        plan.monitors.save_file_names()
    return plan


def delete_namespace(user: AnyUser, name: str, *, dry_run: bool = False) -> NamespacePlan:
    return apply(user, NamespaceFiles(name, {DEFAULT_KIND: []}), dry_run=dry_run)


def find_namespace(user: AnyUser, name: str) -> Namespace:
    """The stored namespace of that name, or an unsaved one."""
    if not re.fullmatch(r"\w[\w .:/@+-]{0,199}", name):
        raise ValidationError({"namespace": "Name a namespace with up to 200 letters, digits and . : / _ -"})
    namespace = Namespace.objects.filter(name=name).first()
    if namespace and not may(user, "view", namespace):
        raise PermissionDenied(f"The namespace {name} belongs to a domain that is not yours.")
    return namespace or Namespace(name=name)


@contextmanager
def editing_namespace(user: AnyUser, namespace: Namespace, dry_run: bool) -> Iterator[None]:
    """The transaction for a change to a namespace. Afterwards it sets the domain, or deletes an empty one.

    A dry run does the same work and rolls it back, so it gets the same errors as a real run.
    """
    with transaction_lock("namespaces"):
        stored = Namespace.objects.filter(name=namespace.name)
        if stored.values_list("updated_at", flat=True).first() != namespace.updated_at:
            raise Conflict(f"Someone else changed the namespace {namespace} meanwhile. Try again.")
        with guarded_write(user, namespace):
            namespace.save()
            yield
            domain_ids = {
                *Monitor.objects.filter(namespace=namespace.name).values_list("domain", flat=True),
                *namespace.audiences.values_list("domain", flat=True),
            }
            _set_domain(user, namespace, domain_ids)
        if not (domain_ids or namespace.sla_jobs.exists()):
            require(user, "delete", namespace)
            Namespace.objects.filter(pk=namespace.pk).delete()
        if dry_run:
            transaction.set_rollback(True)


def _check_size(files: NamespaceFiles, sections: Sections) -> None:
    """Small files can cause much work, because each entry repeats a default, and variables repeat SQL."""
    for key in ("default_domain", "default_resource"):
        if len(getattr(files, key)) > MAX_DEFAULT_LENGTH:
            raise ValidationError({key: f"Give a {key} of at most {MAX_DEFAULT_LENGTH} characters."})
    lengths = (
        get_kind(kind).sql_length(entry) for kind, own in sections.monitors.items() for entry in own.values()
    )
    if any(total > MAX_SQL_LENGTH for total in accumulate(lengths)):
        message = (
            f"With its variables filled in, the SQL of this namespace passes {MAX_SQL_LENGTH:,} characters. "
            "Move some monitors to another namespace."
        )
        raise InvalidConfig([sections.diagnostics.add_error((), message)])


def _set_domain(user: AnyUser, namespace: Namespace, domain_ids: set[Any]) -> None:
    if len(domain_ids) > 1 and not scope_of(user).all_domains:
        raise PermissionDenied("A namespace belongs to one domain. Use one for each of your domains.")
    if domain_ids:
        namespace.domain_id = next(iter(domain_ids)) if len(domain_ids) == 1 else None
        namespace.save()
