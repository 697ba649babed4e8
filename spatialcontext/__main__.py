from spatialcontext.cli.main import main

main()
