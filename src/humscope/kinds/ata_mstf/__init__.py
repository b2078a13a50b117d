"""The ata-mstf kind: anomaly scores for known machines, from the embeddings of ATA-MSTF-Net."""
