"""Keeping the user, the password and the token of a remote's URL out of all that is printed or stored."""

import re
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)[^/]*@")
_QUERY = re.compile(r"\?.*")


def shown(url: str) -> str:
    return _QUERY.sub("", _USER.sub("", url)) if "://" in url else url


def redacted(text: str, url: str) -> str:
    """A library's message may quote the whole URL or any part of it, encoded or not."""
    if "://" not in url:
        return text
    users, queries = _USER.findall(url), _QUERY.findall(url)
    passwords = [user[:-1].partition(":")[2] for user in users]
    tokens = [pair.partition("=")[2] for query in queries for pair in query.split("&")]
    for part in (*users, *queries):
        text = text.replace(part, "")
    secrets = {form for each in (*passwords, *tokens) if each for form in (each, unquote(each))}
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return text
