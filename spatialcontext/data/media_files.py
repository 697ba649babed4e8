"""List image and video files."""

from pathlib import Path

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}
VIDEO_SUFFIXES = {
    ".mp4", ".mov", ".avi", ".mkv", ".m4v", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".webm", ".wmv", ".dcm", ".dicom",
    ".vob", ".vro", ".mxf", ".flv", ".f4v", ".3gp", ".asf", ".ogv", ".dv", ".m2t", ".m2v", ".h264", ".h265", ".hevc",
    ".mjpeg", ".mjpg", ".y4m",
}  # fmt: skip


def list_files(directory: Path, suffixes: set[str] | None = None) -> list[Path]:
    """Recursively list all files, or those with one of the lowercase `suffixes`, sorted. Hidden ones are skipped."""
    files = []
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            if not directory.resolve().is_relative_to(path.resolve()):  # A symlink to an ancestor is a cycle.
                files += list_files(path, suffixes)
        elif suffixes is None or path.suffix.lower() in suffixes:
            files.append(path)
    return files
