"""Cases, float64 references and verdicts, which `halfwide check`, `halfwide tune` and the tests share."""
