"""The base classes of the REST API. They send every read and write through the permission gate."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Any, cast

from django.core.exceptions import ValidationError
from django.db import InterfaceError, OperationalError
from django.db.models import Model, ProtectedError, Q, QuerySet
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import URLResolver, include, path
from django.views.defaults import page_not_found
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import get_lib_doc_excludes
from rest_framework import generics, mixins, serializers, views, viewsets
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter

from access.deletion import describe_protected
from access.gate import guarded_write, permitted, require, set_related, visible
from access.models import AccountSettings, AnyUser
from common.validation import Conflict, dotted_path

_MAX_UNKNOWN_KEYS = 20


class VisibleRelation(serializers.PrimaryKeyRelatedField):
    """The id of a related row. A hidden row gets the same error as a row that does not exist."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(pk_field=serializers.UUIDField(), **kwargs)

    def get_queryset(self) -> QuerySet:
        rows = cast(QuerySet, super().get_queryset())
        visible_rows = permitted(self.context["request"].user, "view", rows)
        # A user who edits through a grant may send back the stored id, although they cannot see that row.
        stored = getattr(getattr(self.parent, "instance", None), f"{self.source}_id", None)
        return rows.filter(Q(pk__in=visible_rows.values("pk")) | Q(pk=stored)) if stored else visible_rows


class GatedSerializer(serializers.ModelSerializer):
    """Saves through the gate. It hides related rows that the caller cannot see, and a save keeps them."""

    serializer_related_field = VisibleRelation
    context: dict[str, Any]

    @property
    def user(self) -> AnyUser:
        return self.context["request"].user

    def visible_ids(self, model: type[Model]) -> set[str]:
        """All ids that the caller can see, loaded once for each request. Use it only for small tables."""
        cache = self.context.setdefault("visible_ids", {})
        if model not in cache:
            cache[model] = {str(pk) for pk in visible(self.user, model).values_list("pk", flat=True)}
        return cache[model]

    def to_representation(self, instance: Any) -> dict[str, Any]:
        data = super().to_representation(instance)
        for name, field in self.fields.items():
            related = getattr(getattr(field, "child_relation", None), "queryset", None)
            if related is not None and data.get(name):
                data[name] = [pk for pk in data[name] if pk in self.visible_ids(related.model)]
        return data

    def create(self, validated_data: dict[str, Any]) -> Model:
        return self.update(cast(Any, self.Meta).model(), validated_data)

    def update(self, instance: Model, validated_data: dict[str, Any]) -> Model:
        with guarded_write(self.user, instance):
            self.write(instance, validated_data)
        return instance

    def write(self, row: Any, values: dict[str, Any]) -> None:
        """Validates and saves the row. An override also runs inside the gate's checks."""
        related = {
            name: values.pop(name)
            for name in list(values)
            if hasattr(self.fields.get(name), "child_relation")
        }
        for name, value in values.items():
            setattr(row, name, value)
        row.full_clean()
        row.save()
        for name, chosen in related.items():
            set_related(self.user, getattr(row, name), chosen)


class Named(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()


class ApiView(generics.GenericAPIView):
    """The base of every view that reads a body with its `serializer_class`. It refuses unknown keys."""

    def get_serializer(self, *args: Any, **kwargs: Any) -> Any:
        serializer = super().get_serializer(*args, **kwargs)
        if "data" in kwargs:
            refuse_unknown_keys(serializer)
        return serializer


class AccountSettingsView(ApiView, generics.RetrieveUpdateAPIView):
    http_method_names = ["get", "patch", "head", "options"]

    def get_object(self) -> AccountSettings:
        require(self.request.user, "change" if self.request.method == "PATCH" else "view", AccountSettings)
        return AccountSettings.load()


class GatedViewSet(ApiView, viewsets.GenericViewSet):
    """Answers 404 for a row that the caller cannot see, and 403 for one that they see and may not change."""

    lookup_value_converter = "uuid"

    def get_queryset(self) -> QuerySet:
        return permitted(self.request.user, "view", super().get_queryset())

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if self.action == "create":
            require(request.user, "add", self.get_queryset().model)

    def check_object_permissions(self, request: Request, obj: Model) -> None:
        action = {"update": "change", "partial_update": "change", "destroy": "delete"}.get(self.action)
        if action:
            require(request.user, action, obj)


class ReadViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, GatedViewSet):
    pass


class EditViewSet(mixins.CreateModelMixin, mixins.UpdateModelMixin, mixins.DestroyModelMixin, ReadViewSet):
    pass


def api_routes(viewsets: dict[str, Any]) -> list[URLResolver]:
    """Routes under `/api/v1/`, named `api-PREFIX-list`, `api-PREFIX-detail` and so on."""
    router = SimpleRouter(use_regex_path=False)
    for prefix, viewset in viewsets.items():
        router.register(prefix, viewset, basename=f"api-{prefix}")
    return [path("api/v1/", include(router.urls))]


# Reading input


def validated_input(serializer_class: type[serializers.Serializer], request: Request) -> dict[str, Any]:
    """Validates the query of a GET, or the body of any other request. Invalid input is answered with 400."""
    data = request.query_params if request.method in SAFE_METHODS else request.data
    serializer = serializer_class(data=data, context={"request": request})
    if request.method not in SAFE_METHODS:
        # A PUT or PATCH may send back the whole object that a GET returned, so allow the view's keys too.
        output = getattr((request.parser_context or {}).get("view"), "serializer_class", None)
        refuse_unknown_keys(serializer, output().fields if output and request.method != "POST" else ())
    serializer.is_valid(raise_exception=True)
    return serializer.validated_data


def refuse_unknown_keys(serializer: Any, also_known: Collection[str] = ()) -> None:
    """Refuses the keys that a bound serializer does not have. DRF would silently ignore a misspelt key.

    Read-only keys are allowed, so that a client can send back what it read. It also refuses a list that is
    too long, which DRF would notice only after it had validated each item.
    """
    unknown = _unknown_keys(serializer, serializer.initial_data, (), also_known)
    if errors := dict(islice(unknown, _MAX_UNKNOWN_KEYS)):
        raise serializers.ValidationError(errors)


def _unknown_keys(
    field: Any, data: Any, parents: tuple[str | int, ...], also_known: Collection[str] = ()
) -> Iterator[tuple[str, list[str]]]:
    if field.read_only:
        return
    if isinstance(data, list) and isinstance(field, serializers.ListSerializer | serializers.ListField):
        if (limit := getattr(field, "max_length", None)) and len(data) > limit:
            yield dotted_path(parents), [field.error_messages["max_length"].format(max_length=limit)]
            return
        for index, item in enumerate(data):
            yield from _unknown_keys(field.child, item, (*parents, index))
    elif isinstance(data, dict) and isinstance(field, serializers.Serializer):
        for key, value in data.items():
            if key in field.fields:
                yield from _unknown_keys(field.fields[key], value, (*parents, key))
            elif key not in also_known:
                yield dotted_path((*parents, key[:100])), [_describe_unknown_key(key[:100], field)]


def _describe_unknown_key(key: str, serializer: serializers.Serializer) -> str:
    known = [name for name, field in serializer.fields.items() if not field.read_only]
    if similar := get_close_matches(key, known, 1, 0.7):
        return f"There is no key {key!r}. Did you mean {similar[0]!r}?"
    return f"There is no key {key!r}." + (f" Choose from {', '.join(known)}." if known else "")


# Error replies


def exception_handler(error: Exception, context: Any) -> Response | None:
    """Extends DRF's handler to the errors raised by the functions that pages and the API share."""
    if isinstance(error, ValidationError):
        error = serializers.ValidationError(serializers.as_serializer_error(error))
    elif isinstance(error, ProtectedError):
        return Response({"detail": describe_protected(error, context["request"].user)}, status=409)
    elif isinstance(error, Conflict):
        return Response({"detail": str(error)}, status=409)
    elif isinstance(error, OperationalError | InterfaceError):
        return Response({"detail": "The database is unavailable."}, status=503, headers={"Retry-After": "5"})
    return views.exception_handler(error, context)


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    """The site's 404 view. An API client gets JSON even when no route matches, as with a malformed id."""
    if request.path.startswith(("/api/", "/ingest/")):
        return JsonResponse({"detail": "There is no such route. Ids are UUIDs."}, status=404)
    return page_not_found(request, exception)


# The OpenAPI document


class Schema(AutoSchema):
    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        if operation := super().get_operation(*args, **kwargs):
            error = {"type": "object", "properties": {"detail": {"type": "string"}}}
            operation["responses"]["4XX"] = {
                "description": "Refused. The cause is in `detail`, or under the name of each wrong field.",
                "content": {"application/json": {"schema": error}},
            }
        return operation


def undocumented_bases() -> list[Any]:
    """The base classes whose docstrings must not appear as the description of their subclasses."""
    return [*get_lib_doc_excludes(), ApiView, GatedSerializer, GatedViewSet]
