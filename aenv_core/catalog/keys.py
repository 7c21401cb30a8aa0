"""Where each kind of blob lies in the store."""

CATALOG_KEY = "catalog-id"


def chunk_key(name: str) -> str:
    return f"chunks/{name[:2]}/{name}"


def index_key(file_id: str) -> str:
    return f"files/{file_id}"


def pages_key(file_id: str) -> str:
    return f"pages/{file_id}"


def manifest_key(subject_id: str, snapshot_id: str) -> str:
    return f"manifests/{subject_id}.{snapshot_id}"
