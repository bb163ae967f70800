"""Insurance pricing: the pure premium as claim frequency times claim severity."""

import numpy as np
import polars as pl

import gbdt_fast as gf

N_POLICIES = 8000
RATING_FACTORS = ["driver_age", "engine_power", "region"]

rng = np.random.default_rng(0)
driver_age = rng.integers(18, 80, N_POLICIES)
engine_power = rng.integers(40, 200, N_POLICIES)
region = rng.choice(["city", "suburb", "rural"], N_POLICIES)
years = rng.uniform(0.1, 1, N_POLICIES).round(2)
claim_rate = 0.2 * np.exp(25 / driver_age + 0.5 * (region == "city"))
claims = rng.poisson(claim_rate * years)
policies = pl.DataFrame(
    {
        "driver_age": driver_age,
        "engine_power": engine_power,
        "region": region,
        "years": years,
        "claims": claims,
        "amount": rng.gamma(2 * claims, 5 * engine_power),
    }
)
training, test = policies[:6000], policies[6000:]

# `exposure` selects the Poisson loss. The Gini index ranks the policies by claims per year.
frequency = gf.train(training, "claims", exposure="years", features=RATING_FACTORS, effort="low")
print("Gini of the frequency model:", frequency.evaluate(test)["gini"])

claimants = training.filter(pl.col("claims") > 0).with_columns(
    mean_amount=pl.col("amount") / pl.col("claims")
)
severity = gf.train(
    claimants,
    "mean_amount",
    weight="claims",
    loss="gamma",
    features=RATING_FACTORS,
    monotone_constraints={"engine_power": 1},
    effort="low",
)

annual_premium = frequency.predict(test, exposure=1) * severity.predict(test)
print(
    "Premium over actual losses:", annual_premium @ test["years"].to_numpy() / test["amount"].sum()
)
print(frequency.partial_dependence(test, "driver_age", points=5, exposure=1))
