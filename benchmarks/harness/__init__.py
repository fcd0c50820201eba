"""What every benchmark needs: processes, gateways, load and reports."""
