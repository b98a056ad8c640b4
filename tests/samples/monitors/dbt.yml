montecarlo:
  job:
    - name: analytics_model_errors
      description: Analytics dbt model errors
      integration:
        type: dbt-cloud
        name: prod-dbt
      asset_selection:
        filters:
          - type: DBT_PROJECT
            dbt_projects: [analytics]
      alert_conditions:
        - condition: dbt_model_error
        - condition: dbt_test_failure
