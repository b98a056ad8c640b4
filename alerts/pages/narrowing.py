from typing import Any, ClassVar

from django import forms

from access.gate import visible
from alerts.filters import ReaderFilter
from jobs.models import Integration, Job
from lineage.models import Table


class Narrowable(ReaderFilter):
    """An API filter on a page. Those in `shown` get controls; links from other pages set the rest."""

    shown: ClassVar[tuple[str, ...]]
    search_hint: ClassVar[str]

    def get_form_class(self) -> Any:
        form = super().get_form_class()
        form.field_order = self.shown
        for name, field in form.base_fields.items():
            if name not in self.shown:
                field.widget = forms.HiddenInput()
        search = form.base_fields["search"]
        search.label, search.help_text = self.search_hint, ""
        search.widget = forms.SearchInput({"placeholder": self.search_hint})
        return form

    def narrowed_to(self) -> list[Any]:
        """The job, table or integration that a link has narrowed the list to."""
        values = self.form.cleaned_data if self.is_valid() else {}
        return [
            row
            for name, model in (("job", Job), ("table", Table), ("integration", Integration))
            if values.get(name)
            for row in visible(self.user, model).filter(pk=values[name])
        ]
