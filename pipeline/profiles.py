"""A table's profile, as a page and in the API. It runs as a task, and waits in a `Handoff` for its user."""

from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import Http404, HttpRequest
from django.shortcuts import get_object_or_404
from django.urls import path, reverse
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from access.gate import require, signed_in, visible
from access.ids import derived_id
from access.models import AnyUser, User
from audiences.models import Audience
from lineage.models import Table
from lineage.warehouses.base import WarehouseError
from monitors.api.monitors import MonitorSerializer
from monitors.kinds.metric.profile import (
    Profile,
    accept_proposals,
    mark_monitored,
    require_may_profile,
    take_profile,
)
from monitors.models import Monitor
from pipeline.models import HANDOFF_LIFETIME, Handoff
from pipeline.trials.service import MAX_AGE, MAX_WAIT, RUNNING, running_tasks, start_task
from ui.api import VisibleRelation, validated_input
from ui.pages import ActionPage, DetailPage

_NOT_FINISHED = "The profile did not finish in time. Tocsin's workers may be busy or stopped. Try again."


def start_profile(user: AnyUser, table: Table) -> None:
    """It does nothing while the user's last profile of this table is running."""
    require_may_profile(user, table)
    pk = _handoff_id(user, table)
    if not running_tasks().filter(pk=pk).exists():
        start_task(user, pk, run_profile, table.pk)


def run_profile(pk: UUID, table_id: UUID) -> None:
    """The task. It checks the user's rights again, since they may have changed while it waited."""
    if not (handoff := running_tasks().filter(pk=pk).first()):
        return
    profile = Profile(status="failed", error=_NOT_FINISHED)
    try:
        user, table = (
            User.objects.filter(pk=handoff.user_id).first(),
            Table.objects.filter(pk=table_id).first(),
        )
        if user and table and handoff.left_at > timezone.now() - MAX_WAIT:
            require_may_profile(user, table)
            profile = take_profile(table)
    except ValidationError as error:
        profile.error = " ".join(error.messages)
    except (PermissionDenied, WarehouseError) as error:
        profile.error = str(error)
    finally:
        Handoff.objects.filter(pk=pk).update(body=profile.model_dump_json())


def find_profile(user: AnyUser, table: Table) -> Profile | None:
    """The user's own profile of the table, if it is recent enough to say what holds today."""
    recent = Handoff.objects.filter(left_at__gt=timezone.now() - HANDOFF_LIFETIME)
    if not (handoff := recent.filter(pk=_handoff_id(user, table)).first()):
        return None
    if handoff.body == RUNNING:
        is_lost = handoff.left_at < timezone.now() - MAX_AGE
        return Profile(status="failed", error=_NOT_FINISHED) if is_lost else Profile()
    profile = Profile.model_validate_json(handoff.body)
    mark_monitored(user, table, profile.proposals)
    return profile


def _finished_profile(user: AnyUser, table: Table) -> Profile:
    require(user, "add", Monitor)
    profile = find_profile(user, table)
    if not profile or profile.status != "done":
        raise ValidationError("Profile the table first. A profile is kept for an hour.")
    return profile


def _handoff_id(user: AnyUser, table: Table) -> UUID:
    return derived_id("profile", signed_in(user).pk, table.pk)


class ProfilePage(DetailPage):
    model = Table
    template_name = "pipeline/profile.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        user = self.request.user
        profile = find_profile(user, self.object)
        return super().get_context_data(
            profile=profile,
            has_new=profile and not all(proposal.is_monitored for proposal in profile.proposals),
            audiences=visible(user, Audience).order_by("-is_fallback", "name"),
        )


class StartProfile(ActionPage):
    model = Table
    action = "view"

    def act(self) -> str:
        start_profile(self.request.user, self.object)
        return reverse("table-profile", args=[self.object.pk])


class AcceptProposals(ActionPage):
    model = Table
    action = "view"

    def act(self) -> Monitor | None:
        user, posted = self.request.user, self.request.POST
        profile = _finished_profile(user, self.object)
        audience = forms.ModelChoiceField(visible(user, Audience), required=False).clean(
            posted.get("audience")
        )
        if not (ids := posted.getlist("proposals")):
            raise ValidationError("Choose at least one check.")
        monitor = accept_proposals(user, self.object, profile, ids, [audience] if audience else [])
        if monitor:
            as_draft = (
                " as a draft. An editor can publish it" if monitor.status == Monitor.Status.DRAFT else ""
            )
            messages.success(self.request, f"Added {monitor}{as_draft}.")
        else:
            messages.info(self.request, "Monitors already have these checks, so nothing was added.")
        return monitor


class ProfileApiView(APIView):
    @extend_schema(responses=Profile)
    def get(self, request: Request, pk: UUID) -> Response:
        """Your own profile of this table from the last hour."""
        if not (profile := find_profile(request.user, _visible_table(request, pk))):
            raise Http404
        return Response(profile.model_dump(mode="json"))

    @extend_schema(request=None, responses={202: Profile})
    def post(self, request: Request, pk: UUID) -> Response:
        """Profiles the table in one query. Read this address until the status is no longer `running`."""
        start_profile(request.user, _visible_table(request, pk))
        return Response(Profile().model_dump(mode="json"), status=202)


class AcceptedProposalsSerializer(serializers.Serializer):
    proposals = serializers.ListField(
        child=serializers.CharField(trim_whitespace=False),
        required=False,
        help_text="Their ids. All, if left out.",
    )
    audiences = serializers.ListField(
        child=VisibleRelation(queryset=Audience.objects.all()), required=False, max_length=100
    )


class AcceptProposalsApiView(APIView):
    @extend_schema(request=AcceptedProposalsSerializer, responses={201: MonitorSerializer, 204: None})
    def post(self, request: Request, pk: UUID) -> Response:
        """Makes one metric monitor from your profile's proposals. 204 means that monitors have them all."""
        table = _visible_table(request, pk)
        require(request.user, "add", Monitor)
        given = validated_input(AcceptedProposalsSerializer, request)
        profile = _finished_profile(request.user, table)
        audiences = set(given.get("audiences", ()))
        if not (monitor := accept_proposals(request.user, table, profile, given.get("proposals"), audiences)):
            return Response(status=204)
        return Response(MonitorSerializer(monitor, context={"request": request}).data, status=201)


def _visible_table(request: HttpRequest | Request, pk: UUID) -> Table:
    return get_object_or_404(visible(request.user, Table), pk=pk)


urlpatterns = [
    path("tables/<uuid:pk>/profile/", ProfilePage.as_view(), name="table-profile"),
    path("tables/<uuid:pk>/profile/start/", StartProfile.as_view(), name="table-profile-start"),
    path("tables/<uuid:pk>/profile/accept/", AcceptProposals.as_view(), name="table-profile-accept"),
    path("api/v1/tables/<uuid:pk>/profile/", ProfileApiView.as_view(), name="api-table-profile"),
    path(
        "api/v1/tables/<uuid:pk>/profile/accept/", AcceptProposalsApiView.as_view(), name="api-table-accept"
    ),
]
