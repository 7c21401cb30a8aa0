"""`check_health.py [CONFIG]` succeeds if the server or gateway with these settings is ready."""

import http.client
import ssl
import sys
from pathlib import Path

from aenv_core.settings.sources import Sources
from aenv_core.settings.values import split_address

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_SECONDS = 5

settings = Sources.read(Path(sys.argv[1]) if sys.argv[1:] else None).settings()
host, port = split_address(settings.listen)
host = _LOOPBACK.get(host, host)
if settings.tls.is_on:
    # The certificate is for a public name, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(host, port, timeout=_SECONDS, context=context)
else:
    connection = http.client.HTTPConnection(host, port, timeout=_SECONDS)
try:
    connection.request("GET", "/health")
    status = connection.getresponse().status
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"{settings.listen} does not answer: {error}")
sys.exit(0 if status == 200 else f"{settings.listen} answers {status}")
