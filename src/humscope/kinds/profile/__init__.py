"""The profile kind: an anomaly detector for one machine, fitted on its healthy audio alone."""
