"""How often the bundled model gives findings and hints, by kind of recording."""

from common import get_recordings_directory, print_markdown_table

import humscope

PATTERNS = {
    "Faulty washers, spin": "washers/00*/00-2*/*.flac",
    "Faulty washers, wash": "washers/00*/00-3*/*.flac",
    "Everyday sounds": "everyday/*/*.flac",
}

if __name__ == "__main__":
    model, rows = humscope.load(), []
    for name, pattern in PATTERNS.items():
        results = [model.check(path) for path in get_recordings_directory().glob(pattern)]
        conditions = (
            [result.verdict == "abnormal" for result in results],
            [bool(result.findings) for result in results],
            [any(finding.rate_hz for finding in result.findings) for result in results],
            [any(finding.hints for finding in result.findings) for result in results],
        )
        rows.append([name, len(results), *map(sum, conditions)])
    print_markdown_table(["Recordings", "Clips", "Abnormal", "With a finding", "With a rate", "With hints"], rows)
