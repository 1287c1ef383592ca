"""The tasks that have no say in AutoMuon's rule. No other task has their data.

Run them only once the constants are fixed. A task whose result has led to a
change belongs in `tuning_tasks.py`.
"""

import functools

import numpy as np
from keras import layers
from keras.losses import MeanSquaredError
from matplotlib import cbook
from matplotlib import image

from benchmarks.quality import data
from benchmarks.quality import tasks
from benchmarks.quality.tasks import Task
from examples import byte_model
from examples.byte_model import Data


def hotel_rates() -> Task:
    """A room's price in euros, as it is, from standardised features."""
    frame = data.table("modeldata", "hotel_rates")
    numbers = ["lead_time", "stays_in_week_nights", "adults", "children"]
    numbers += ["arrival_date_num", "historical_adr"]
    labels = ["meal", "market_segment", "reserved_room_type", "customer_type"]
    x = data.standardized(data.features(frame, numbers, labels))
    y = frame[["avg_price_per_room"]].to_numpy("float32")
    return tasks.sequential(
        lambda: tasks.mlp(128, 64, 1),
        data.split(x, y, 3072),
        32,
        0.01,
        MeanSquaredError,
    )


def loans() -> Task:
    """A loan's grade, by an MLP with BatchNormalization and dropout."""
    frame = data.table("openintro", "loans_full_schema").fillna(0)
    numbers = ["annual_income", "debt_to_income", "total_debit_limit"]
    numbers += ["inquiries_last_12m", "total_credit_limit", "delinq_2y"]
    numbers += ["loan_amount", "installment", "term"]
    labels = ["homeownership", "verified_income", "loan_purpose"]
    x = data.standardized(np.log1p(data.features(frame, numbers, labels)))

    def stack() -> list[layers.Layer]:
        result = []
        for _ in range(3):
            result += [
                layers.Dense(128, "relu"),
                layers.BatchNormalization(momentum=0.9),
                layers.Dropout(0.1),
            ]
        return [*result, layers.Dense(7)]

    parts = data.split(x, data.codes(frame["grade"]), 2048)
    return tasks.sequential(stack, parts, 64, 0.01)


def lectures() -> Task:
    """Students' marks for lectures, from a table of students and lecturers."""
    frame = data.table("lme4", "InstEval")
    ids = np.stack([data.codes(frame[x]) for x in ("s", "d", "lectage")], 1)
    ids += np.cumsum([0, *(ids.max(0)[:-1] + 1)], dtype="int32")
    return tasks.sequential(
        lambda: [
            layers.Embedding(int(ids.max()) + 1, 8),
            layers.Flatten(),
            *tasks.mlp(32, 5),
        ],
        data.split(ids, data.codes(frame["y"]), 8192),
        128,
        0.005,
    )


def terrain() -> Task:
    """The ground's height, from sines and cosines of a place's coordinates."""
    heights = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]
    places = np.indices(heights.shape).reshape(2, -1).T / heights.shape
    angles = np.hstack([np.pi * 2**k * places for k in range(6)])
    x = np.hstack([np.sin(angles), np.cos(angles)]).astype("float32")
    y = data.standardized(heights.reshape(-1, 1).astype("float32"))
    return tasks.sequential(
        lambda: tasks.mlp(96, 96, 96, 96, 1),
        data.split(x, y, 8192),
        256,
        0.005,
        MeanSquaredError,
    )


def denoising() -> Task:
    """Patches of a photograph, from noisy ones. Each fifth row is held out."""
    pixels = image.imread(cbook.get_sample_data("grace_hopper.jpg")) / 255
    random = np.random.default_rng(0)

    def part(rows: np.ndarray, count: int) -> Data:
        tops = 16 * random.choice(rows, count)
        lefts = random.integers(pixels.shape[1] - 16, size=count)
        y = np.stack(
            [pixels[i : i + 16, j : j + 16] for i, j in zip(tops, lefts)]
        )
        x = y + random.normal(0, 0.1, y.shape)
        return x.astype("float32"), y.astype("float32")

    rows = np.arange(len(pixels) // 16)
    conv = functools.partial(layers.Conv2D, kernel_size=3, padding="same")
    return tasks.sequential(
        lambda: [*(conv(16, activation="relu") for _ in range(4)), conv(3)],
        (part(rows[rows % 5 != 2], 8192), part(rows[rows % 5 == 2], 512)),
        8,
        0.005,
        MeanSquaredError,
    )


def pet_names() -> Task:
    """The next letter of a pet's name, by two LSTMs."""
    names = data.table("openintro", "seattlepets")["animal_name"].dropna()
    rows = [list((b"\n" + x.encode()).ljust(11)[:11]) for x in names]
    letters = np.array(rows, "int32")
    return tasks.sequential(
        lambda: [
            layers.Embedding(256, 24),
            layers.LSTM(64, return_sequences=True),
            layers.LSTM(64, return_sequences=True),
            layers.Dense(256),
        ],
        data.split(letters[:, :-1], letters[:, 1:], 2048),
        32,
        0.015,
    )


def bird_strikes() -> Task:
    """The bytes of pilots' reports, by a transformer of width 96."""
    reports = data.table("openintro", "birds")["remarks"].dropna()
    text = np.frombuffer("\n".join(reports).encode(), "uint8")
    held_out, training = np.split(text, [len(text) // 10])
    return Task(
        functools.partial(byte_model.build_model, width=96, blocks=3),
        lambda count, seed: byte_model.sample(training, count, seed),
        byte_model.sample(held_out, 256, seed=0),
        8,
        0.004,
    )


def artworks() -> Task:
    """A work's medium, of the eight most common, by the whole of MiniLM."""
    from benchmarks.quality import encoder

    frame = data.table("modeldata", "tate_text").dropna(subset="title")
    media = frame["medium"]
    frame = frame[media.isin(media.value_counts().index[:8])]
    vocabulary, x = encoder.tokenize(frame["title"], 8)
    training, validation = data.split(x, data.codes(frame["medium"]), 512)
    model = functools.partial(encoder.classifier, vocabulary, 8, 8, blocks=6)
    return Task(model, data.epochs(training), validation, 24, 0.0003)
