"""AutoMuon: Muon and Adam at fixed step sizes, on a schedule of their own."""
