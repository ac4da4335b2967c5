"""What a file's name says about its content."""

from lmp.errors import InputError

_COMPRESSION = {"gz", "gzip", "bz2", "xz", "zst", "zstd"}

_READABLE = {
    "text": "txt text md markdown rst",
    "jsonl": "jsonl ndjson jsonlines ldjson",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather ipc",
}
_UNREADABLE = {
    "image": "png jpg jpeg gif bmp tif tiff webp ico icns heic avif svg psd",
    "media file": "mp3 wav flac ogg opus m4a aac mp4 m4v mov avi mkv webm",
    "archive": "zip tar tgz tbz2 txz 7z rar jar whl lz4 dmg iso",
    "PDF or office file": "pdf doc docx odt rtf xls xlsx ods ppt pptx odp epub mobi",
    "binary file": "pyc pyo so dll dylib exe o a class wasm bin pt pth ckpt safetensors gguf onnx "
    "npy npz pkl pickle h5 db sqlite sqlite3 ttf otf woff woff2",
}
_REMEDIES = {
    "archive": "Unpack it and give the folder.",
    "PDF or office file": "Save or export it as plain text or CSV.",
}
_FORMATS = {
    suffix: kind
    for kind, suffixes in (_READABLE | _UNREADABLE).items()
    for suffix in suffixes.split()
}


def format_of(name: str) -> str:
    """A format, a kind of file that holds no text, or "unknown", which the content decides."""
    suffixes = name.lower().split(".")[1:]
    if suffixes and suffixes[-1] in _COMPRESSION:
        suffixes.pop()
    return _FORMATS.get(suffixes[-1], "unknown") if suffixes else "unknown"


def is_table(kind: str) -> bool:
    return kind in _READABLE and kind != "text"


def is_readable(kind: str) -> bool:
    return kind not in _UNREADABLE


def unreadable(name: str, kind: str) -> InputError:
    remedy = _REMEDIES.get(kind, "Give text, JSON, JSON Lines, CSV, TSV, Parquet or Arrow files.")
    return InputError(f"{name} is {'an' if kind[0] in 'aeiou' else 'a'} {kind}, not text. {remedy}")
