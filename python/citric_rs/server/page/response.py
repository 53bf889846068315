"""The chat page as one response, so that its scripts and styles need no route and no key."""

import base64
import hashlib
import re
from functools import cache
from importlib import resources

from starlette.responses import HTMLResponse

_POLICY = (
    "default-src 'none'; script-src {script}; style-src {style}; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_ASSET = re.compile(r'<script src="(.+?)"></script>|<link rel="stylesheet" href="(.+?)">')


def page_response() -> HTMLResponse:
    html, policy = _assemble()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


@cache
def _assemble() -> tuple[str, str]:
    """The page with its files inlined, and a policy that allows those files alone."""
    hashes: dict[str, list[str]] = {"script": [], "style": []}

    def inline(asset: re.Match[str]) -> str:
        tag, source = "script" if asset[1] else "style", _read(asset[1] or asset[2])
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        hashes[tag].append(f"'sha256-{digest}'")
        return f"<{tag}>{source}</{tag}>"

    html = _ASSET.sub(inline, _read("index.html"))
    return html, _POLICY.format_map({tag: " ".join(them) for tag, them in hashes.items()})


def _read(name: str) -> str:
    return resources.files("citric_rs.server.page").joinpath(name).read_text("utf-8")
