"""Talk to a server through the OpenAI completions API, in token ids."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import httpx

from tqconf.outcomes import HarnessError, Violation

REQUEST_SECONDS = 600  # a first request can spend minutes compiling kernels


class Client:
    def __init__(self, url: str, explain: Callable[[], str]) -> None:
        """`explain` says why the server may have stopped answering."""
        self._url, self._explain = url, explain

    def healthy(self) -> bool:
        try:
            return httpx.get(f"{self._url}/health", timeout=5, trust_env=False).is_success
        except httpx.HTTPError:
            return False

    def complete(self, prompt: Sequence[int], count: int) -> list[int]:
        body = {
            "prompt": list(prompt),
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        response = self._request("POST", "/v1/completions", body)
        try:
            return [int(token) for token in response.json()["choices"][0]["token_ids"]]
        except (ValueError, LookupError, TypeError) as error:
            raise HarnessError(f"the server's answer has no token ids: {response.text[:200]!r}") from error

    def draft_counts(self) -> tuple[int, int]:
        metrics = self._request("GET", "/metrics").text

        def total(name: str) -> int:
            samples = re.findall(rf"^vllm:spec_decode_num_{name}_tokens_total\S* (\S+)$", metrics, re.MULTILINE)
            if not samples:
                raise HarnessError(f"the server has no metric for {name} tokens")
            return round(sum(map(float, samples)))

        return total("draft"), total("accepted")

    def _request(self, method: str, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            response = httpx.request(method, self._url + path, json=body, timeout=REQUEST_SECONDS, trust_env=False)
        except httpx.TimeoutException as error:
            raise Violation("hang", f"no answer within {REQUEST_SECONDS} s: {self._explain()}") from error
        except httpx.HTTPError as error:
            raise Violation("crash", f"the server stopped answering: {self._explain()}") from error
        if response.is_server_error:
            raise Violation("crash", f"HTTP {response.status_code}: {self._explain()}")
        if not response.is_success:
            raise HarnessError(
                f"the server rejected the request with HTTP {response.status_code}: {response.text[:200]!r}"
            )
        return response
