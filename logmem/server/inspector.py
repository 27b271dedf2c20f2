"""`/ui`: the inspector's files. The page holds no data, and asks the API with a token."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
# With trusted types and no policy, the browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def routes(redeem: Callable[[str], str | None] | None) -> list[Route]:
    """`redeem` swaps the code in the link that `logmem ui` printed for a token."""

    async def file(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in _files():
            return Response("There is no such file.\n", 404, _HEADERS, "text/plain")
        return Response(_files()[name], 200, _HEADERS, _MEDIA_TYPES[name.rpartition(".")[2]])

    async def to_the_page(request: Request) -> Response:
        return Response(status_code=308, headers={"Location": "../ui"})

    async def session(request: Request) -> Response:
        code = request.headers.get("authorization", "").removeprefix("Bearer ")
        token = redeem and redeem(code)
        return JSONResponse({"token": token}, 200 if token else 401, {"Cache-Control": "no-store"})

    return [
        Route("/ui", file),
        Route("/ui/", to_the_page),
        Route("/ui/session", session, methods=["POST"]),
        Route("/ui/{name}", file),
    ]


@cache
def _files() -> dict[str, bytes]:
    found = (files("logmem.server") / "ui").iterdir()
    return {f.name: f.read_bytes() for f in found if f.name.rpartition(".")[2] in _MEDIA_TYPES}
