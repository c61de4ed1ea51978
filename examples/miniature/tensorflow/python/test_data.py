from pathlib import Path

SUMS = [list(map(int, line.split())) for line in (Path(__file__).parent / "testdata/sums.txt").read_text().splitlines()]
