"""The API for users, teams, the caller's own profile, keys and grants."""

from typing import Any

from django.contrib.auth.models import Group
from django.contrib.auth.password_validation import validate_password
from django.db.models import Model, QuerySet
from django.shortcuts import get_object_or_404
from django.urls import path
from django_filters.rest_framework import CharFilter, FilterSet
from drf_spectacular.utils import extend_schema
from rest_framework import generics, mixins, serializers
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from access.gate import require, signed_in, visible
from access.grants import actions_by_holder, grantable_models, set_grant
from access.keys import issue_key, revoke_key
from access.models import Key, Team, User
from access.models.user import PROFILE_FIELDS
from access.roles import no_privilege_escalation, role_of
from accounts.effective_access import effective_access
from ui import api


class NoEscalationSerializer(api.GatedSerializer):
    def update(self, instance: Any, validated_data: dict[str, Any]) -> Any:
        with no_privilege_escalation(self.user, instance):
            if not instance._state.adding:
                # We save the whole row. Without a reload, that could undo a deactivation made meanwhile.
                instance.refresh_from_db(from_queryset=type(instance).objects.select_for_update())
            return super().update(instance, validated_data)


class NoEscalationViewSet(api.EditViewSet):
    def perform_destroy(self, instance: Any) -> None:
        with no_privilege_escalation(self.request.user, instance):
            instance.delete()


class UserSerializer(NoEscalationSerializer):
    role = serializers.SlugRelatedField(
        "name", queryset=Group.objects.all(), required=False, write_only=True, allow_null=True
    )
    password = serializers.CharField(
        write_only=True,
        required=False,
        max_length=1000,
        trim_whitespace=False,
        validators=[validate_password],
    )

    class Meta:
        model = User
        fields = [
            "id", "username", "email", "password", "first_name", "last_name", "role", "domains",
            "all_domains", "is_active", "is_suspended", "phone", "slack_member_id",
        ]  # fmt: skip
        read_only_fields = ["is_suspended"]

    def to_representation(self, instance: User) -> dict[str, Any]:
        return {**super().to_representation(instance), "role": role_of(instance)}

    def write(self, row: User, values: dict[str, Any]) -> None:
        if row._state.adding:
            values.setdefault("role", Group.objects.get(name="viewer"))
        # A reply shows only the highest role. Sending that role back must not remove the user's other roles.
        has_new_role = "role" in values and getattr(values["role"], "name", None) != role_of(row)
        role = values.pop("role", None)
        if "password" in values or row._state.adding:
            row.set_password(values.pop("password", None))
        # `is_active: false` turns a suspension into a deactivation. But a client that also sends
        # `is_suspended: true` is only sending back what it read.
        if values.get("is_active") is False and self.initial_data.get("is_suspended") is not True:
            row.is_suspended = False
        super().write(row, values)
        if has_new_role:
            row.groups.set([role] if role else [])


class UserFilter(FilterSet):
    username = CharFilter(method="filter_username")

    class Meta:
        model = User
        fields = ["is_active"]

    def filter_username(self, users: QuerySet[User], _: str, name: str) -> QuerySet[User]:
        return users.filter(pk__in=[user.pk for user in User.objects.named(name)])


class UserViewSet(NoEscalationViewSet):
    queryset = User.objects.prefetch_related("groups", "domains")
    serializer_class = UserSerializer
    filterset_class = UserFilter
    search_fields = ["username", "email"]


class UserAccessView(APIView):
    @extend_schema(responses=dict)
    def get(self, request: Request, pk: str) -> Response:
        user = get_object_or_404(visible(request.user, User), pk=pk)
        if user != request.user:
            require(request.user, "administer", User)
        return Response(effective_access(request.user, user))


class TeamSerializer(NoEscalationSerializer):
    roles = serializers.SlugRelatedField(
        slug_field="name", queryset=Group.objects.all(), many=True, source="groups", required=False
    )

    class Meta:
        model = Team
        fields = ["id", "name", "members", "roles", "domains", "all_domains", "sso_group"]

    def to_representation(self, instance: Team) -> dict[str, Any]:
        return {**super().to_representation(instance), "roles": [role.name for role in instance.groups.all()]}

    def write(self, row: Team, values: dict[str, Any]) -> None:
        roles = values.pop("groups", None)
        super().write(row, values)
        if roles is not None:
            row.groups.set(roles)


class TeamViewSet(NoEscalationViewSet):
    queryset = Team.objects.prefetch_related("members", "groups", "domains")
    serializer_class = TeamSerializer


class ProfileSerializer(serializers.ModelSerializer):
    role = serializers.SerializerMethodField()
    email = serializers.CharField(read_only=True, help_text="It may be empty.")

    class Meta:
        model = User
        fields = ["id", "username", "email", "role", *PROFILE_FIELDS]
        read_only_fields = ["username"]

    def get_role(self, user: User) -> str | None:
        return role_of(user)

    def update(self, instance: User, validated_data: dict[str, Any]) -> User:
        instance.save_profile(validated_data)
        return instance


class ProfileView(api.ApiView, generics.RetrieveUpdateAPIView):
    """The caller's own account."""

    serializer_class = ProfileSerializer
    http_method_names = ["get", "patch", "head", "options"]

    def get_object(self) -> Any:
        return self.request.user


class KeySerializer(api.GatedSerializer):
    key = serializers.CharField(read_only=True, source="credential", help_text="Shown once, on creation.")

    class Meta:
        model = Key
        fields = ["id", "name", "user", "created_at", "revoked_at", "key"]
        read_only_fields = ["user", "revoked_at"]

    def create(self, validated_data: dict[str, Any]) -> Key:
        key, credential = issue_key(signed_in(self.user), validated_data.get("name", ""))
        key.credential = credential  # type: ignore[attr-defined]
        return key


class KeyViewSet(mixins.CreateModelMixin, mixins.DestroyModelMixin, api.ReadViewSet):
    queryset = Key.objects.all()
    serializer_class = KeySerializer

    def perform_destroy(self, instance: Key) -> None:
        revoke_key(instance)


class GrantSerializer(serializers.Serializer):
    user = api.VisibleRelation(queryset=User.objects.all(), required=False)
    role = serializers.CharField(required=False)
    actions = serializers.ListField(
        child=serializers.CharField(),
        help_text="These replace the actions that the holder had. An empty list revokes the grant.",
    )

    def validate(self, values: dict[str, Any]) -> dict[str, Any]:
        roles = visible(self.context["request"].user, Group).filter(name=values.get("role"))
        holder = values.get("user") or roles.first()
        if holder is None or values.keys() >= {"user", "role"}:
            raise serializers.ValidationError("Give either a user's id or a role's name.")
        return {"holder": holder, "actions": values["actions"]}


class GrantsSerializer(serializers.Serializer):
    results = GrantSerializer(many=True)


@extend_schema(responses=GrantsSerializer)
class GrantsView(APIView):
    serializer_class = GrantSerializer

    def get(self, request: Request, kind: str, pk: str) -> Response:
        results = []
        for holder, actions in actions_by_holder(request.user, self._find_row(kind, pk)).items():
            named = {"user": holder.pk} if isinstance(holder, User) else {"role": holder.name}
            results.append({**named, "actions": actions})
        return Response({"results": results, "next": None})

    def post(self, request: Request, kind: str, pk: str) -> Response:
        row, grant = self._find_row(kind, pk), api.validated_input(GrantSerializer, request)
        set_grant(request.user, row, grant["holder"], grant["actions"])
        return self.get(request, kind, pk)

    def _find_row(self, kind: str, pk: str) -> Model:
        models = {f"{model._meta.model_name}s": model for model in grantable_models()}
        if kind not in models:
            raise NotFound(f"Grants are for {', '.join(models)}.")
        return get_object_or_404(visible(self.request.user, models[kind]), pk=pk)


urlpatterns = [
    path("api/v1/grants/<slug:kind>/<uuid:pk>/", GrantsView.as_view(), name="api-grants"),
    path("api/v1/profile/", ProfileView.as_view(), name="api-profile"),
    path("api/v1/users/<uuid:pk>/access/", UserAccessView.as_view(), name="api-users-access"),
    *api.api_routes({"keys": KeyViewSet, "users": UserViewSet, "teams": TeamViewSet}),
]
