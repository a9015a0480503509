"""Pure rules from records to findings. No torch, no files, no clock."""
