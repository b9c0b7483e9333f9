"""Alfeld's attack: doctor nine years of sunspot counts so that the forecast misses the next solar maximum."""

import numpy as np

import sapper
from sapper.tasks import Autoregression, steer_forecast, windows

series = sapper.datasets.load_sunspots()
model = Autoregression.fit(series.loc[:1975], order=9)
window, flat = series.loc[1978:1986].to_numpy(), np.full(8, 50.0)

attacks = {
    "honest": window,
    "penalty 1": steer_forecast(model, window, flat, penalty=1),
    "within 10": steer_forecast(model, window, flat, threat=sapper.Threat("linf", 10, bounds=(0, None))),
}
print("The forecast for 1987 to 1994, which the adversary wants flat at 50:")
for name, seen in attacks.items():
    print(f"  {name:>9}: {model.forecast(seen, 8).round()}, largest change {abs(seen - window).max():.1f}")

recent = windows(series.loc[1967:], order=9)
result = sapper.audit(
    model.regressor(step=3), recent, None, sapper.Threat("linf", bounds=(0, None), deviation=25)
)
print(f"Moving the three-year forecast by 25:\n  {result.verdict()}")
