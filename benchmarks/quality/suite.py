"""The tasks on which optimizers that need no tuning meet a tuned AdamW."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.quality import set_aside_tasks as aside
from benchmarks.quality import tuning_tasks as tuning
from benchmarks.quality.tasks import Task


class Entry(NamedTuple):
    title: str
    task: Callable[[], Task]
    steps: int


TUNING = {
    "diamonds": Entry("Diamond prices, not normalised", tuning.diamonds, 3000),
    "wages": Entry("Wages, batch 8", tuning.wages, 4000),
    "flights": Entry("Flight delays, batch 1,024", tuning.flights, 600),
    "ratings": Entry("MovieLens ratings", tuning.ratings, 1000),
    "demand": Entry("Power demand, LSTM", tuning.demand, 1000),
    "long": Entry(
        "Images, long run",
        partial(tuning.image_mlp, (64, 64, 10), 16, 4096),
        20_000,
    ),
    "wide": Entry(
        "Images, width 1,024",
        partial(tuning.image_mlp, (1024, 1024, 10), 64, 2048),
        300,
    ),
    "batch_norm": Entry("Images, CNN with BatchNorm", tuning.batch_norm, 1000),
    "residual": Entry("Images, 18-layer ResNet", tuning.residual_cnn, 500),
    "autoencoder": Entry("Images, autoencoder", tuning.autoencoder, 800),
    "gru": Entry("Code, GRU", tuning.gru, 600),
    "transformer": Entry("Code, transformer", tuning.transformer, 240),
    "wide_transformer": Entry(
        "Code, transformer of width 192",
        partial(tuning.transformer, 0.002, 192),
        200,
    ),
    "reviews": Entry("Food reviews, CNN", tuning.reviews, 300),
    "lora": Entry("Food reviews, LoRA on MiniLM", tuning.lora, 100),
    "fine_tune": Entry("Film titles, MiniLM", tuning.fine_tune, 100),
}

SET_ASIDE = {
    "hotel_rates": Entry("Hotel prices in euros", aside.hotel_rates, 3000),
    "loans": Entry("Loan grades, with dropout", aside.loans, 1500),
    "lectures": Entry("Lecture ratings, embeddings", aside.lectures, 1000),
    "terrain": Entry("Terrain from coordinates", aside.terrain, 1500),
    "denoising": Entry("Denoising a photograph, CNN", aside.denoising, 600),
    "pet_names": Entry("Pets' names, two LSTMs", aside.pet_names, 600),
    "bird_strikes": Entry(
        "Pilots' reports, transformer", aside.bird_strikes, 300
    ),
    "artworks": Entry("Artworks' titles, whole MiniLM", aside.artworks, 80),
}

SUITE = TUNING | SET_ASIDE
