def pick_port():
    import minipicker

    return minipicker.PORT
