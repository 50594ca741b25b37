from oddflow.service.capture.source import warm_up as warm_up  # old
