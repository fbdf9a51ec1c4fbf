"""Tells a hub that is down from one that refuses. AgentX's Python runs this too: import nothing here."""

# By name, as each HTTP library has classes of its own.
_NO_ANSWER = {
    *("ConnectionError", "ClientConnectionError", "NetworkError", "ProxyError", "SSLError", "gaierror"),
    *("TimeoutError", "Timeout", "TimeoutException", "ChunkedEncodingError", "RemoteProtocolError"),
}


def is_outage_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


def is_outage(error: BaseException) -> bool:
    """Libraries wrap the first error in their own, so the whole chain is read."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for each in chain:
        status = getattr(getattr(each, "response", None), "status_code", getattr(each, "status", None))
        if isinstance(status, int):
            return is_outage_status(status)
        if _NO_ANSWER & {kind.__name__ for kind in type(each).__mro__}:
            return True
    # The hub's client raises this with no cause when it is told to stay offline.
    return any(type(each).__name__ == "LocalEntryNotFoundError" for each in chain)
