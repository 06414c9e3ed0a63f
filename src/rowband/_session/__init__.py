"""The one road of every call to a layer or model: check, trace, plan, allocate, run."""
