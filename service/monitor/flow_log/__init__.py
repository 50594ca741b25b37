"""The flow log: every flow of the taps, as Parquet files in the state folder."""
