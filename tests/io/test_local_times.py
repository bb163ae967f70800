"""Features use local time in every container, and `time` orders rows by their instants."""

import datetime
import json
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from gbdt_fast.dataset.builder import build_training_dataset
from gbdt_fast.settings import Settings

ZONES_AND_CLOCK_CHANGES = [
    (zoneinfo.ZoneInfo("Europe/Paris"), "2024-10-27 01:00"),
    (zoneinfo.ZoneInfo("America/New_York"), "2024-03-10 07:00"),
    (zoneinfo.ZoneInfo("Australia/Lord_Howe"), "2024-04-06 15:00"),
    (datetime.timezone(-datetime.timedelta(hours=9, minutes=30)), "2024-01-01 00:00"),
]


def generate_times(zone, center, rng):
    """Return shuffled zoned times at a 15-minute interval, from a day before to after `center`."""
    offsets = pd.to_timedelta(15 * (rng.permutation(200) - 100), "min")
    return pd.Series(pd.Timestamp(center, tz="UTC") + offsets, name="t").dt.tz_convert(zone)


def list_containers(times, directory):
    frame = times.to_frame()
    frame.to_csv(directory / "t.csv", index=False)
    frame.astype(f"datetime64[ns, {times.dt.tz}]").to_parquet(directory / "t.parquet")
    objects = [time.to_pydatetime() for time in times]
    return [
        frame,
        frame.astype(object),
        pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
        pa.table(frame),
        pl.DataFrame(pa.table(frame)),
        {"t": objects},
        [{"t": time} for time in objects],
        {"t": [time.isoformat() for time in objects]},
        {"t": [time.strftime("%a %b %d %H:%M:%S %z %Y") for time in objects]},
        directory / "t.csv",
        directory / "t.parquet",
    ]


@pytest.mark.parametrize(("zone", "center"), ZONES_AND_CLOCK_CHANGES)
def test_zoned_and_naive_times_give_same_predictions(zone, center, rng, tmp_path):
    times = generate_times(zone, center, rng)
    naive = times.dt.tz_localize(None).to_frame()
    y = (times.dt.hour + 0.5 * times.dt.day_of_week).to_numpy()
    settings = {"n_estimators": 5, "min_samples_leaf": 1, "n_jobs": 1}
    expected = gf.train(naive, y, **settings).predict(naive)
    model = gf.train(times.to_frame(), y, **settings)
    assert len(set(expected)) > 20
    for data in [naive, *list_containers(times, tmp_path)]:
        assert_array_equal(model.predict(data), expected)
    for data in list_containers(times[:3], tmp_path):
        assert_array_equal(model.predict(data), expected[:3])


@pytest.mark.parametrize(("zone", "center"), ZONES_AND_CLOCK_CHANGES)
def test_time_argument_orders_rows_by_instant(zone, center, rng, tmp_path):
    times = generate_times(zone, center, rng)
    arguments = [(data, "t") for data in list_containers(times, tmp_path)]
    arguments += [({"x": rng.random(200)}, array) for array in (times, times.tolist())]
    for data, time in arguments:
        metadata_columns = {"target": rng.random(200), "time": time}
        dataset = build_training_dataset(data, metadata_columns, Settings(n_jobs=1))
        assert_array_equal(dataset.metadata.auxiliary_columns["time"], times.rank() - 1)


def test_equal_instants_in_different_zones_keep_their_local_times():
    noon = datetime.datetime(2024, 1, 1, 12, tzinfo=datetime.UTC)
    times = [noon.astimezone(datetime.timezone(datetime.timedelta(hours=h))) for h in (0, 5, -8)]
    for data in ({"t": times}, pd.DataFrame({"t": times})):
        assert gf.read_table(data)["t"].dt.hour().to_list() == [12, 17, 4]


@pytest.mark.parametrize("n_rows", [1, 40])
@pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")
def test_released_model_converts_zoned_times_to_utc(n_rows, tmp_path):
    path = Path(__file__).parents[1] / "models" / "2-formats"
    gf.load(f"{path}.gbdt").save(tmp_path / "m.gbdt")
    model = gf.load(tmp_path / "m.gbdt")
    row = json.loads(Path(f"{path}.json").read_text())["rows"][0]
    utc = pd.date_range("2023-01-31", periods=80, freq="37h", tz="UTC")
    zoned = utc.tz_convert("Pacific/Honolulu")

    def predict_times(times):
        rows = [row | {"joined": time} for time in times]
        batches = [rows[start : start + n_rows] for start in range(0, len(rows), n_rows)]
        return np.concatenate([model.predict_raw(batch) for batch in batches])

    expected = predict_times(utc.tz_localize(None))
    assert (predict_times(zoned.tz_localize(None)) != expected).any()
    assert_array_equal(predict_times(zoned), expected)
    assert_array_equal(predict_times(zoned.astype(str)), expected)
