from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest

from access.admin.base import GatedAdmin, RecordAdmin
from monitors.editing import delete_monitor, save_monitor
from monitors.models import Monitor, MonitorAudience, Namespace, VolumeResult, VolumeRule


class MonitorForm(forms.ModelForm):
    seen_version = forms.IntegerField(widget=forms.HiddenInput)
    status = forms.ChoiceField(choices=[pair for pair in Monitor.Status.choices if pair[0] != "deleted"])

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["seen_version"] = self.instance.version


@admin.register(Monitor)
class MonitorAdmin(GatedAdmin):
    form = MonitorForm
    editable = (
        "name",
        "description",
        "status",
        "priority",
        "data_quality_dimension",
        "notes",
        "seen_version",
    )
    can_delete = True
    keeps_history = False  # `monitors.editing` writes it
    list_display = ("name", "type", "status", "priority", "namespace")
    list_filter = ("type", "status")
    search_fields = ("name",)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.version = form.cleaned_data["seen_version"]
        save_monitor(request.user, obj)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        return [str(monitor) for monitor in objs], {"monitors": len(objs)}, set(), []

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        delete_monitor(request.user, obj)


admin.site.register(Namespace, RecordAdmin, list_display=("name", "domain", "updated_at"))
admin.site.register(
    MonitorAudience, RecordAdmin, list_display=("monitor", "audience", "escalate_after_minutes")
)
admin.site.register(VolumeRule, RecordAdmin, list_display=("monitor", "state", "last_run_at"))
admin.site.register(VolumeResult, RecordAdmin, list_display=("table", "state", "since"))
