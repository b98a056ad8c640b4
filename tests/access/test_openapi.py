from io import StringIO

from django.core.management import call_command


def test_the_document_is_valid_openapi(db):
    document = StringIO()

    call_command("spectacular", validate=True, fail_on_warn=True, stdout=document)

    assert "/api/v1/monitors/" in document.getvalue()


def test_the_api_page_has_no_inline_style(admin_client):
    page = admin_client.get("/api/v1/docs/").text
    assert "swagger-ui.css" in page and "<style" not in page
