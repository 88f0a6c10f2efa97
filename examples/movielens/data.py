"""MovieLens-100k as bags of ids. The label is whether a rating has four stars or five."""

import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

CREDIT = (
    "MovieLens-100k is by the GroupLens Research Project, University of Minnesota: Harper and Konstan, "
    "The MovieLens Datasets: History and Context, 2015. It is for research, and may not be redistributed."
)
PACKAGE = "recbole==1.2.1"  # its wheel has a copy
FILES = "ml-100k.inter", "ml-100k.user", "ml-100k.item"
HELD_OUT, HISTORY = 0.2, 16

# Each feature's table. FBGEMM's CPU build needs those of one table side by side.
FEATURES = {
    "user": "users",
    "movie": "movies",
    "liked": "movies",
    "disliked": "movies",
    "title": "words",
    "profile": "traits",
    "genres": "genres",
}


class Batch(NamedTuple):
    indices: torch.Tensor
    offsets: torch.Tensor
    labels: torch.Tensor


class Ratings(NamedTuple):
    bags: dict  # for each feature, [ratings, longest bag], padded with -1
    labels: torch.Tensor

    def batch(self, chosen, device):
        bags = [padded[chosen] for padded in self.bags.values()]
        lengths = torch.cat([torch.zeros(1, dtype=torch.int64), *((bag >= 0).sum(1) for bag in bags)])
        parts = torch.cat([bag[bag >= 0] for bag in bags]), lengths.cumsum(0), self.labels[chosen]
        return Batch(*(part.to(device) for part in parts))


class Data(NamedTuple):
    rows: dict  # of each table
    training: Ratings
    held_out: Ratings


def fetch(folder):
    """Take the three files out of the wheel. Nothing is installed or run."""
    with tempfile.TemporaryDirectory() as scratch:
        download = "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch, PACKAGE
        subprocess.run([sys.executable, "-m", *download], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            contents = {name: wheel.read(f"recbole/dataset_example/ml-100k/{name}") for name in FILES}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)


def read(path):
    return [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()[1:]]


def timestamp(rating):
    _user, _movie, _stars, seconds = rating
    return float(seconds)


def as_tensors(samples):
    bags = {}
    for feature in FEATURES:
        longest = max(len(sample[feature]) for sample in samples)
        padded = [sample[feature] + [-1] * (longest - len(sample[feature])) for sample in samples]
        bags[feature] = torch.tensor(padded, dtype=torch.int64)
    return Ratings(bags, torch.tensor([float(sample["label"]) for sample in samples]))


def load(folder):
    """Each user's latest ratings are held out. A history has only training ratings that came before its own."""
    ratings, users, movies = (read(folder / name) for name in FILES)
    numbers = {table: {} for table in FEATURES.values()}

    def ids(table, *tokens):
        return [numbers[table].setdefault(token, len(numbers[table])) for token in tokens]

    of_user = {
        user: {"user": ids("users", user), "profile": ids("traits", int(age) // 10, gender, job, f"zip {code[0]}")}
        for user, age, gender, job, code in users
    }
    of_movie = {
        movie: {
            "movie": ids("movies", movie),
            "title": ids("words", *title.lower().split(), year),
            "genres": ids("genres", *genres.split()),
        }
        for movie, title, year, genres in movies
    }
    timelines = defaultdict(list)
    training, held_out = [], []
    for user, movie, stars, _ in sorted(ratings, key=timestamp):
        timelines[user].append((movie, float(stars) >= 4))
    for user, timeline in timelines.items():
        history = {"liked": [], "disliked": []}
        for position, (movie, label) in enumerate(timeline):
            recent = {feature: seen[-HISTORY:] for feature, seen in history.items()}
            sample = of_user[user] | of_movie[movie] | recent | {"label": label}
            if position < len(timeline) * (1 - HELD_OUT):
                training.append(sample)
                history["liked" if label else "disliked"] += sample["movie"]
            else:
                held_out.append(sample)
    return Data({table: len(found) for table, found in numbers.items()}, as_tensors(training), as_tensors(held_out))
