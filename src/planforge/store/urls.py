"""Opening a URL with fsspec. That is an extra, and slow to import, so this is its only importer."""

from typing import Any

from planforge.runtime.errors import InputError

FileSystem = Any  # fsspec has no type annotations


def open_url(url: str, **options: Any) -> tuple[FileSystem, str]:
    """A URL's file system, which remembers no listings, and its path there."""
    try:
        from fsspec import url_to_fs

        files, path = url_to_fs(url, use_listings_cache=False, **options)
    except ImportError as error:
        raise InputError(
            f"A package that reads {url} is missing ({error}). planforge's extra `remote` has those for "
            "folders, s3://, https:// and hf://: run `pip install '.[remote]'` in its checkout."
        ) from None
    except ValueError as error:
        raise InputError(f"{url} cannot be opened ({error}). Write it like s3://bucket/folder.") from None
    return files, path
