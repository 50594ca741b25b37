"""The one writer: detection, incidents, outputs, the flow log and learning."""
