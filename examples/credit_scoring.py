"""Credit scoring: monotone constraints, reason codes, a monthly refit and an export."""

import numpy as np
import polars as pl

import gbdt_fast as gf


def generate_loans(n_rows: int, seed: int) -> pl.DataFrame:
    """Return synthetic loan applications, with the outcome `defaulted`."""
    rng = np.random.default_rng(seed)
    income = rng.lognormal(10.5, 0.5, n_rows).round(-2)
    debt = rng.lognormal(9, 0.8, n_rows).round(-2)
    late_payments = rng.poisson(0.6, n_rows)
    purpose = rng.choice(["car", "home", "business"], n_rows)
    log_odds = np.log(debt / income) + 0.7 * late_payments + 0.8 * (purpose == "business") - 1.5
    return pl.DataFrame(
        {
            "income": income,
            "debt": debt,
            "late_payments": late_payments,
            "purpose": purpose,
            "defaulted": rng.logistic(size=n_rows) < log_odds,
        }
    )


history, applications = generate_loans(3000, seed=1), generate_loans(1000, seed=2)
model = gf.train(
    history,
    "defaulted",
    monotone_constraints={"income": -1, "debt": 1, "late_payments": 1},
    metric=["gini", "ks"],
    export_format="lightgbm",  # Use only features that the export can represent.
)
print("Gini on new applications:", model.evaluate(applications)["gini"])

# Explain each rejection relative to the applicants who were approved.
is_rejected = model.predict(applications, threshold=0.3)
approved = applications.filter(~is_rejected).head(100)
print(model.reasons(applications.filter(is_rejected), top=2, direction="up", background=approved))

# Each month: check for drift before any outcome is known, and later refit without a new search.
print(model.drift(applications.drop("defaulted")))
model = model.refit(pl.concat([history, applications]))
model.to_lightgbm("credit_model.txt")
