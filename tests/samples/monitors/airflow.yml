montecarlo:
  job:
    - name: nightly_etl_failures
      description: Nightly ETL failures
      integration:
        type: airflow
        name: prod-airflow
      jobs:
        - name: load_orders
          group: daily_dag
      asset_selection:
        filters:
          - type: JOB_TAG
            job_tags: ["tier:gold"]
            job_tags_operator: HAS_ANY
        exclusions:
          - type: JOB_MCON
            jobs:
              - name: legacy_load
                group: daily_dag
      alert_conditions:
        - condition: etl_job_failure
      audiences:
        - data-platform-oncall
