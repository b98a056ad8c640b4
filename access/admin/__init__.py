# The libraries' modules are imported first so that their registrations can be taken back: none of them
# passes the gate, and django-q2's would run any function that an admin names.
import allauth.account.admin
import allauth.socialaccount.admin
import auditlog.admin
import django.contrib.auth.admin
import django_q.admin  # noqa: F401
from django.contrib import admin

admin.site.unregister(list(admin.site._registry))
admin.site.site_header = admin.site.site_title = "Tocsin admin"
admin.site.index_title = "People, access and records"

from access.admin import people, records  # noqa: E402, F401
