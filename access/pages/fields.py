import re
from typing import Any

from django import forms

from access.gate import scope_of, visible
from access.models import Domain


class ListField(forms.CharField):
    """A list of words, typed with commas or line breaks between them."""

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(map(str, value)) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        words = (word.strip() for word in re.split(r"[,\n]", super().clean(self.prepare_value(value))))
        return list(dict.fromkeys(filter(None, words)))


def domain_field(user: Any, **options: Any) -> forms.ModelChoiceField:
    """The domain that a row belongs to. Only a user with all domains may leave it empty."""
    anywhere = scope_of(user).all_domains
    return forms.ModelChoiceField(
        visible(user, Domain),
        required=not anywhere,
        empty_label="Whole account" if anywhere else None,
        **options,
    )
