import atexit
import os
import shutil
import tempfile

os.environ["TOCSIN_HOME"] = tempfile.mkdtemp(prefix="tocsin-tests-")
atexit.register(shutil.rmtree, os.environ["TOCSIN_HOME"], ignore_errors=True)
os.environ["TOCSIN_URL"] = "http://testserver"
os.environ["TOCSIN_ALLOWED_NETWORKS"] = "127.0.0.0/8"
os.environ["EMAIL_URL"] = "memorymail://"
# Never the DATABASE_URL of a real install that happens to be in the environment.
os.environ["DATABASE_URL"] = os.environ.get("TEST_DATABASE_URL", "")

from config.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
TOCSIN_PROXIES = {}
WHITENOISE_AUTOREFRESH = True
if "sqlite" in DATABASES["default"]["ENGINE"]:  # noqa: F405
    # Each test uses more statements than the default of 128, so none would last until the next test.
    DATABASES["default"]["OPTIONS"]["cached_statements"] = 2000  # noqa: F405
    # pytest-django leaves the name alone only for Django's own SQLite backend.
    DATABASES["default"]["TEST"] = {"NAME": ":memory:"}  # noqa: F405
