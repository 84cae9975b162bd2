"""An SMTP server for the tests, which needs STARTTLS and a password. It prints its port, then each mail as JSON.

Run it in a directory with `smtp.pem` and `smtp-key.pem`. While there is a file `stall`, it takes no mail.
"""

import asyncio
import email
import email.policy
import json
import ssl
from pathlib import Path
from typing import Any

from aiosmtpd.smtp import SMTP, AuthResult, Envelope, LoginPassword


class Handler:
    async def handle_RCPT(self, _server: SMTP, _session: Any, envelope: Envelope, address: str, _options: Any) -> str:
        if address.startswith("gone@"):
            return "550 no such mailbox"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server: SMTP, _session: Any, envelope: Envelope) -> str:
        if Path("stall").exists():
            Path("stalled").touch()
            await asyncio.Event().wait()
        mail = email.message_from_bytes(envelope.original_content, policy=email.policy.default)
        fields = {"to": envelope.rcpt_tos, "subject": mail["subject"], "body": mail.get_content()}
        print(json.dumps(fields), flush=True)
        return "250 OK"


def authenticate(_server: SMTP, _session: Any, _envelope: Envelope, _mechanism: str, login: LoginPassword) -> Any:
    return AuthResult(success=(login.login, login.password) == (b"gpus", b"sesame"), handled=False)


async def main() -> None:
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain("smtp.pem", "smtp-key.pem")
    options = {"tls_context": tls, "require_starttls": True, "auth_required": True, "authenticator": authenticate}
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: SMTP(Handler(), hostname="localhost", **options), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
