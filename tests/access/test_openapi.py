from io import StringIO

from django.core.management import call_command


def test_the_document_is_valid_openapi(db):
    document = StringIO()

    call_command("spectacular", validate=True, fail_on_warn=True, stdout=document)

    assert "/api/v1/monitors/" in document.getvalue()
